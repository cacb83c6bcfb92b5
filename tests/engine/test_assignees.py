import pytest

from phaseline import Conflict, FlowFailed, Forbidden
from phaseline.orchestrator.core.flow.records import Person
from support.rig import child, human


async def test_only_an_assignee_answers(rig):
    flow = await rig.start(activities=[human("ok", assignees=["cfo", "{{ boss }}"])], input={"boss": ["李", "audit"]})
    (request,) = (await flow.wait()).requests
    assert request.assignees == ["cfo", "李", "audit"]
    for by in (None, "eve"):
        with pytest.raises(Forbidden, match="is for cfo, 李, audit"):
            await flow.respond("approve", by=by)
    with pytest.raises(Forbidden, match='"eve" cannot answer as "cfo"'):
        await rig.engine.inbox.respond(request.request_id, {"decision": "approve", "by": "cfo"}, Person("eve"))
    await rig.engine.inbox.respond(request.request_id, {"decision": "approve"}, Person("ada", ["audit"]))
    assert (await flow.result())["by"] == "ada"
    with pytest.raises(Forbidden):
        await flow.respond("approve", request=request, by="eve")
    with pytest.raises(FlowFailed, match="name nobody"):
        await (await rig.start(activities=[human("ok", assignees="{{ [] }}")])).result()


@pytest.mark.parametrize("last", ["approve", "reject"])
async def test_approvals_are_of_different_people_and_one_rejection_rejects(rig, last):
    entry = human("ok", approvals=3, humanMode="CHOICE", choices=["a", "b"], onReject="CONTINUE")
    flow = await rig.start(activities=[child("sub", activities=[entry])])
    (request,) = (await flow.wait()).requests
    with pytest.raises(Forbidden, match="needs 3 different people"):
        await flow.respond("approve", value="a")
    first = await flow.respond("approve", value="a", by="ada")
    flow = await rig.restart(flow)
    assert (first.status, await flow.respond("approve", value="a", by="ada")) == ("open", first)
    with pytest.raises(Conflict, match="has approved already"):
        await flow.respond("approve", value="a", comment="Again", by="ada")
    with pytest.raises(Conflict, match='"ada" has approved another value'):
        await flow.respond("approve", value="b", by="bob")
    await flow.respond("approve", value="a", by="bob")
    listed = [each.approved_by async for each in rig.session.requests()]
    assert listed == [(await flow.state()).requests[0].approved_by] == [["ada", "bob"]]
    await flow.respond(last, value="a", by="cy")
    assert await flow.result() == {"approved": last == "approve", "value": "a", "comment": None, "by": "cy"}
    assert await flow.respond("approve", request=request, value="a", by="ada") == first
