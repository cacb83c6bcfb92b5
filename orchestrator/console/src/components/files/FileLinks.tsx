import { useState } from "react";
import { href } from "../../router";
import { Dialog } from "../ui/Dialog";
import { Some } from "../ui/Some";
import { Viewer } from "./Viewer";

/** A click shows the file without leaving the page, so that a half-written answer stays. */
export function FileLinks({ flowId, paths, at }: { flowId: string; paths: string[]; at?: number }) {
  const [shown, show] = useState<string>();
  return (
    <div className="row tight">
      <Some of={paths} first={8}>
        {(path) => (
          <a
            key={path}
            className="chip file"
            title={path}
            href={href(["flows", flowId, "files"], { path, at })}
            onClick={(event) => {
              if (event.metaKey || event.ctrlKey || event.shiftKey) return;
              event.preventDefault();
              show(path);
            }}
          >
            {path.replace(/^\/agents\//, "")}
          </a>
        )}
      </Some>
      {shown && (
        <Dialog title={shown.split("/").at(-1) ?? ""} isWide onClose={() => show(undefined)}>
          <Viewer flowId={flowId} path={shown} at={at} />
        </Dialog>
      )}
    </div>
  );
}
