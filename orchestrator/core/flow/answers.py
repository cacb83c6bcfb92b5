"""Taking a person's answer. The first wins, and the same again changes nothing."""

from msgspec.structs import replace

from phaseline.bridge.values import digest_of
from phaseline.orchestrator.core.errors import Conflict, Fault, Invalid, NotFound, did_you_mean
from phaseline.orchestrator.core.flow import commands, events
from phaseline.orchestrator.core.flow.events import Answer, Event
from phaseline.orchestrator.core.flow.phases import PhaseManager
from phaseline.orchestrator.core.flow.scratch import write_faults
from phaseline.orchestrator.core.flow.state import Flow, Request
from phaseline.orchestrator.core.flow.steps import home_of
from phaseline.orchestrator.core.plan import Human
from phaseline.orchestrator.core.schemas import schema_faults
from phaseline.vfs import paths
from phaseline.vfs.manifest import Changes


def respond(flow: Flow, command: commands.Respond, now_ms: int) -> list[Event]:
    request = flow.requests.get(command.request_id)
    if request is None:
        raise NotFound(f"flow {flow.id} has no request {command.request_id}")
    answer = replace(
        command.answer, decision=command.answer.decision.lower(), files=_placed(flow, request, command.answer.files)
    )
    if request.answer and digest_of(request.answer) == digest_of(answer):
        return []
    if request.status != "open":
        found = f'was answered with "{request.answer.decision}"' if request.answer else f"is {request.status}"
        raise Conflict(f"expected request {command.request_id} to be open, but it {found}")
    if faults := _faults(flow, request, answer):
        raise Invalid("the answer is invalid", faults)
    if answer.rollback_to is not None:
        PhaseManager(flow, now_ms).check_target(answer.rollback_to, "rollbackTo")
    return [events.RequestClosed(command.request_id, "answered", answer, command.by)]


def _placed(flow: Flow, request: Request, files: Changes) -> Changes:
    """Files given with an answer, with relative paths taken from the activity's home folder."""
    if request.activity_id is None:
        return files
    home = home_of(flow.plan.activity[request.activity_id], request.index)
    try:
        return {paths.resolve(path, home): file for path, file in files.items()}
    except paths.BadPath as error:
        raise Invalid("the answer is invalid", [Fault("files", str(error))]) from None


def _faults(flow: Flow, request: Request, answer: Answer) -> list[Fault]:
    question = request.question
    if answer.decision not in question.decisions:
        expected = f'expected one of {", ".join(question.decisions)}, but found "{answer.decision}"'
        return [Fault("decision", expected + did_you_mean(answer.decision, question.decisions))]
    faults = _file_faults(flow, answer)
    if answer.decision in ("approve", "complete") and question.schema is not None:
        faults += schema_faults(question.schema, answer.value, "value")
    if answer.value is not None and answer.decision not in ("approve", "reject", "complete"):
        faults.append(Fault("value", f'the decision "{answer.decision}" takes no value'))
    work = flow.plan.activity[request.activity_id].work if request.activity_id else None
    if answer.files and isinstance(work, Human):
        faults.append(Fault("files", "a HUMAN activity has no files"))
    rolls_back = answer.decision == "reject" and isinstance(work, Human) and work.on_reject == "ROLLBACK"
    if answer.rollback_to is not None and not rolls_back:
        faults.append(Fault("rollbackTo", "only a rejection that rolls back takes rollbackTo"))
    return faults


def _file_faults(flow: Flow, answer: Answer) -> list[Fault]:
    if answer.files and answer.decision != "complete":
        return [Fault("files", 'only the decision "complete" takes files')]
    return write_faults(flow.tree(), answer.files)
