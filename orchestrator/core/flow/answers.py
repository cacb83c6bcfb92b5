"""Taking a person's answer. The first wins, and the same again changes nothing."""

from msgspec.structs import replace

from phaseline.bridge.faults import Fault, did_you_mean
from phaseline.bridge.schemas import schema_faults
from phaseline.bridge.values import digest_of
from phaseline.orchestrator.core.errors import Conflict, Invalid, NotFound
from phaseline.orchestrator.core.flow import commands, events, rollback, spending
from phaseline.orchestrator.core.flow.events import Event
from phaseline.orchestrator.core.flow.parts import Request
from phaseline.orchestrator.core.flow.people import detour_of
from phaseline.orchestrator.core.flow.records import Answer
from phaseline.orchestrator.core.flow.scratch import write_faults
from phaseline.orchestrator.core.flow.state import Flow
from phaseline.orchestrator.core.plan import Human
from phaseline.vfs import paths
from phaseline.vfs.manifest import Changes


def respond(flow: Flow, command: commands.Respond, now_ms: int) -> list[Event]:
    request = flow.requests.get(command.request_id)
    if request is None:
        raise NotFound(f"flow {flow.id} has no request {command.request_id}")
    answer = replace(
        command.answer, decision=command.answer.decision.lower(), files=_placed(request, command.answer.files)
    )
    if request.answer and digest_of(request.answer) == digest_of(answer):
        return []
    if request.status != "open":
        found = f'was answered with "{request.answer.decision}"' if request.answer else f"is {request.status}"
        raise Conflict(f"expected request {command.request_id} to be open, but it {found}")
    if faults := _faults(flow, request, answer):
        raise Invalid("the answer is invalid", faults)
    if _has_way_back(answer) and isinstance(work := _work(flow, request), Human):
        rollback.check(flow, detour_of(work, answer), "rollbackTo")
    closed = events.RequestClosed(command.request_id, "answered", answer, command.by)
    return [closed, spending.after_answer(flow, answer)] if request.question.kind == "budget" else [closed]


def _placed(request: Request, files: Changes) -> Changes:
    """Files given with an answer, with relative paths taken from the activity's home folder."""
    try:
        return {paths.resolve(path, request.home): file for path, file in files.items()}
    except paths.BadPath as error:
        raise Invalid("the answer is invalid", [Fault("files", str(error))]) from None


def _faults(flow: Flow, request: Request, answer: Answer) -> list[Fault]:
    question = request.question
    if answer.decision not in question.decisions:
        expected = f'expected one of {", ".join(question.decisions)}, but found "{answer.decision}"'
        return [Fault("decision", expected + did_you_mean(answer.decision, question.decisions))]
    faults = _file_faults(flow, answer) + (spending.faults(answer) if question.kind == "budget" else [])
    if answer.decision in ("approve", "complete") and question.schema is not None:
        faults += schema_faults(question.schema, answer.value, "value")
    if answer.value is not None and answer.decision not in ("approve", "reject", "complete"):
        faults.append(Fault("value", f'the decision "{answer.decision}" takes no value'))
    work = _work(flow, request)
    if answer.files and isinstance(work, Human):
        faults.append(Fault("files", "a HUMAN activity has no files"))
    rolls_back = answer.decision == "reject" and isinstance(work, Human) and work.on_reject == "ROLLBACK"
    if _has_way_back(answer) and not rolls_back:
        faults.append(Fault("rollbackTo", "only a rejection that rolls back takes rollbackTo, reuse and redo"))
    return faults


def _file_faults(flow: Flow, answer: Answer) -> list[Fault]:
    if answer.files and answer.decision != "complete":
        return [Fault("files", 'only the decision "complete" takes files')]
    return write_faults(flow.tree(), answer.files)


def _has_way_back(answer: Answer) -> bool:
    return answer.rollback_to is not None or answer.reuse or answer.redo is not None


def _work(flow: Flow, request: Request) -> object:
    """Of an open request."""
    return request.key and flow.activity_of(flow.visit.executions[request.key]).work
