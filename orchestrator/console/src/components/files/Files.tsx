import { useMemo, useState } from "react";
import { useFiles } from "../../api/queries";
import type { FileInfo, Flow } from "../../api/types";
import { size } from "../../format";
import { change, href, hrefWith, numberIn, usePlace } from "../../router";
import type { Run } from "../../run/run";
import { Empty, Loaded } from "../ui/Loaded";
import { Rows } from "../ui/Rows";
import { Point } from "./Point";
import { Viewer } from "./Viewer";

interface Entry {
  path: string;
  depth: number;
  file?: FileInfo;
}

/** Files and their folders as rows, without what is under a closed folder. `files` are sorted by path. */
function treeOf(files: FileInfo[], closed: string[]) {
  const rows = new Map<string, Entry>();
  for (const file of files) {
    const names = file.path.split("/").slice(1);
    for (let depth = 0, path = ""; depth < names.length && !closed.includes(path); depth++) {
      path += `/${names[depth]}`;
      if (!rows.has(path)) rows.set(path, { path, depth, file: path === file.path ? file : undefined });
    }
  }
  return [...rows.values()];
}

export function Files({ flow, run }: { flow: Flow; run: Run }) {
  const { params } = usePlace();
  const at = numberIn(params.at);
  const files = useFiles(flow.flowId, { at });
  const [closed, setClosed] = useState<string[]>([]);
  const rows = useMemo(() => {
    const wanted = files.data?.items.filter(({ path }) =>
      path.toLowerCase().includes(params.find?.toLowerCase() ?? ""),
    );
    return treeOf(wanted ?? [], closed);
  }, [files.data, closed, params.find]);
  const row = ({ path, depth, file }: Entry) => {
    const [name, style, isClosed] = [path.split("/").at(-1), { paddingLeft: 10 + 14 * depth }, closed.includes(path)];
    return file ? (
      <a
        className="line"
        style={style}
        href={hrefWith({ path })}
        title={path}
        aria-current={path === params.path ? "true" : undefined}
      >
        <span className="grow">{name}</span>
        <span className="muted">{size(file.size)}</span>
      </a>
    ) : (
      <button
        type="button"
        className="line folder"
        style={style}
        aria-expanded={!isClosed}
        onClick={() => setClosed(isClosed ? closed.filter((each) => each !== path) : [...closed, path])}
      >
        <span className="grow">{name}</span>
      </button>
    );
  };
  return (
    <>
      <div className="row">
        <Point label="As of" run={run} seq={at} onChange={(seq) => change({ at: seq })} />
        <input
          type="range"
          aria-label="Event"
          min={1}
          max={flow.seq}
          value={at ?? flow.seq}
          onChange={({ target }) => change({ at: Number(target.value) < flow.seq ? target.value : null })}
        />
        <input
          type="search"
          placeholder="Filter by path"
          aria-label="Filter by path"
          defaultValue={params.find}
          onChange={({ target }) => change({ find: target.value })}
        />
      </div>
      <Loaded query={files}>
        {({ items, nextCursor }) =>
          items.length ? (
            <div className="split">
              <div className="card flush">
                <Rows of={rows} label="Files" className="tall">
                  {row}
                </Rows>
                {!rows.length && <p className="loading">No path holds that.</p>}
                {nextCursor && (
                  <p className="loading">Only the first {items.length.toLocaleString("en")} files are listed.</p>
                )}
              </div>
              {params.path ? (
                <div className="card stack">
                  <Viewer flowId={flow.flowId} path={params.path} at={at} />
                  <a href={href(["flows", flow.flowId, "lineage"], { path: params.path })}>Who wrote and read it</a>
                </div>
              ) : (
                <Empty title="Choose a file" />
              )}
            </div>
          ) : (
            <Empty title="The flow has no files at this point" />
          )
        }
      </Loaded>
    </>
  );
}
