import { useState } from "react";
import { useAction } from "../../api/actions";
import { post, Refusal } from "../../api/client";
import type { Fault, FlowSummary } from "../../api/types";
import { counted } from "../../format";
import { Dialog } from "../ui/Dialog";
import { Problem } from "../ui/Loaded";

const AT_ONCE = 3;

/** One that is refused stops no other. */
async function actOnAll({ action, flows }: { action: string; flows: FlowSummary[] }) {
  const left = [...flows];
  const faults: Fault[] = [];
  const work = async () => {
    for (let flow = left.pop(); flow; flow = left.pop()) {
      const path = flow.flowId;
      await post(["flows", path, action]).catch(({ message }) => faults.push({ path, message }));
    }
  };
  await Promise.all(Array.from({ length: AT_ONCE }, work));
  if (faults.length) throw new Refusal(409, `${faults.length} of ${counted(flows.length, "flow")} refused`, faults);
}

export function ManyFlows({ flows, onDone }: { flows: FlowSummary[]; onDone(): void }) {
  const act = useAction(actOnAll);
  const [doomed, setDoomed] = useState<FlowSummary[]>();
  const failed = flows.filter((flow) => flow.status === "failed");
  const unfinished = flows.filter((flow) => ["running", "paused"].includes(flow.status));
  const run = (action: string, chosen: FlowSummary[]) => {
    setDoomed(undefined);
    act.mutate({ action, flows: chosen }, { onSettled: onDone });
  };
  return (
    <>
      {flows.length > 0 && (
        <div className="toolbar row">
          <strong>{flows.length} selected</strong>
          <button type="button" disabled={!failed.length || act.isPending} onClick={() => run("retry", failed)}>
            Retry {failed.length} failed
          </button>
          <button type="button" disabled={!unfinished.length || act.isPending} onClick={() => setDoomed(unfinished)}>
            Cancel {unfinished.length} unfinished
          </button>
        </div>
      )}
      <Problem error={act.error} />
      {doomed && (
        <Dialog title={`Cancel ${counted(doomed.length, "flow")}?`} onClose={() => setDoomed(undefined)}>
          <p>A cancelled flow cannot be resumed.</p>
          <div className="row end">
            <button type="button" className="danger" onClick={() => run("cancel", doomed)}>
              Cancel {counted(doomed.length, "flow")}
            </button>
          </div>
        </Dialog>
      )}
    </>
  );
}
