import { useDiff } from "../../api/queries";
import type { Flow, Schemas } from "../../api/types";
import { size } from "../../format";
import { change, numberIn, usePlace } from "../../router";
import type { Run } from "../../run/run";
import { Fold } from "../ui/Fold";
import { Empty, Loaded } from "../ui/Loaded";
import { Some } from "../ui/Some";
import { Status } from "../ui/Status";
import { Value } from "../ui/Value";
import { Point } from "./Point";

const OPEN_FILES = 5;
const OPEN_CHARS = 1000;
const MARKS: Record<string, string> = { "+": "good", "-": "bad", "@": "quiet" };

export function Changes({ flow, run }: { flow: Flow; run: Run }) {
  const { params } = usePlace();
  const from = numberIn(params.from) ?? run.visits.findLast((visit) => visit.undone)?.endSeq ?? 1;
  const to = numberIn(params.to);
  return (
    <>
      <div className="row">
        <Point label="From" run={run} seq={from} onChange={(seq) => change({ from: seq ?? flow.seq })} />
        <Point label="To" run={run} seq={to} onChange={(seq) => change({ to: seq })} />
      </div>
      <Diff flowId={flow.flowId} from={from} to={to} />
    </>
  );
}

export function Diff({ flowId, from, to }: { flowId: string; from: number; to?: number }) {
  return (
    <Loaded query={useDiff(flowId, from, to)}>
      {({ files, vars }) => (
        <div className="stack tight">
          {!files.length && !vars.length && <Empty title="Nothing has changed" />}
          <Some of={files} first={50}>
            {(file) => (
              <Fold
                key={file.path}
                className="change"
                isOpen={files.length === 1 || (files.length <= OPEN_FILES && (file.patch?.length ?? 0) < OPEN_CHARS)}
                summary={<Title name={file.path} change={file.change} />}
              >
                <Patch file={file} />
              </Fold>
            )}
          </Some>
          <Some of={vars} first={50}>
            {({ name, change, before, after }) => (
              <Fold
                key={name}
                className="change"
                isOpen={!files.length}
                summary={<Title name={`variable ${name}`} change={change} />}
              >
                <div className="columns padded">
                  {change !== "added" && <Side title="Before" value={before} />}
                  {change !== "deleted" && <Side title="After" value={after} />}
                </div>
              </Fold>
            )}
          </Some>
        </div>
      )}
    </Loaded>
  );
}

const Title = ({ name, change }: { name: string; change: string }) => (
  <>
    <code className="grow">{name}</code>
    <Status status={change} />
  </>
);

const Side = ({ title, value }: { title: string; value: unknown }) => (
  <div>
    <h3>{title}</h3>
    <Value of={value} />
  </div>
);

function Patch({ file }: { file: Schemas["FileChange"] }) {
  if (file.patch === null) {
    const sizes = [file.before, file.after].map((side) => (side ? size(side.size) : "nothing"));
    return <p className="loading">Not text, or too large to compare: from {sizes.join(" to ")}.</p>;
  }
  const lines = [...file.patch.split("\n").slice(2, -1).entries()];
  return (
    <div className="patch">
      <Some of={lines} first={400}>
        {([number, line]) => (
          <div key={number} className={MARKS[line.charAt(0)]}>
            {line}
          </div>
        )}
      </Some>
    </div>
  );
}
