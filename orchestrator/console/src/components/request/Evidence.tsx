import type { FlowError, Request } from "../../api/types";
import { isObject } from "../../format";
import { useRun } from "../../run/useRun";
import { Diff } from "../files/Changes";
import { FileLinks } from "../files/FileLinks";
import { Fold } from "../ui/Fold";
import { Some } from "../ui/Some";
import { Failure, Value } from "../ui/Value";

const isEmpty = (value: unknown) => value == null || (typeof value === "object" && !Object.keys(value).length);

/** What a person needs to judge a request. */
export function Evidence({ request }: { request: Request }) {
  const { data, kind } = request;
  if (kind === "escalation" && isObject(data) && Array.isArray(data.errors)) {
    const { errors, ...rest } = data;
    return (
      <>
        <Some of={[...errors.entries()].reverse()} first={3}>
          {([place, error]: [number, FlowError & { attempt: number }]) => (
            <Failure key={place} error={error} label={`Attempt ${error.attempt}:`} />
          )}
        </Some>
        <Data value={Object.fromEntries(Object.entries(rest).filter(([, value]) => !isEmpty(value)))} />
      </>
    );
  }
  const isPhase = isObject(data) && Object.keys(data).join() === "results,files" && Array.isArray(data.files);
  const texts = isPhase ? (data.files as unknown[]) : [];
  const paths = texts.filter((each) => typeof each === "string");
  return (
    <>
      {["confirm", "choice", "form"].includes(kind) && request.status === "open" && (
        <SinceRejection request={request} />
      )}
      <Data value={isPhase ? data.results : data} />
      {paths.length > 0 && <FileLinks flowId={request.flowId} paths={paths} />}
    </>
  );
}

const Data = ({ value }: { value: unknown }) =>
  !isEmpty(value) && (
    <div className="well scrolls">
      <Value of={value} />
    </div>
  );

function SinceRejection({ request }: { request: Request }) {
  const { run } = useRun(request.flowId);
  const last = run.visits.findLast((visit) => visit.undone && visit.steps.has(request.activityId ?? ""));
  if (!last?.endSeq) return null;
  const summary = (
    <span className="text">
      What changed since it was sent back{last.undone?.feedback && <q>{last.undone.feedback}</q>}
    </span>
  );
  return (
    <Fold summary={summary} isOpen>
      <div className="scrolls">
        <Diff flowId={request.flowId} from={last.endSeq} />
      </div>
    </Fold>
  );
}
