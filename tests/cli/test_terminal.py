"""Prompts, in a pseudo-terminal."""

import os
import re

import pexpect


def human(activity_id, **config):
    return {"activityId": activity_id, "type": "HUMAN", "config": config}


def talk(child, *turns):
    """Each turn is what to wait for, and what to type then."""
    for awaited, typed in turns:
        child.expect_exact(awaited)
        if typed is not None:
            child.sendline(typed)


def ending(child):
    """The exit code, and what was left to read without its styles."""
    child.expect(pexpect.EOF)
    child.wait()
    return child.exitstatus, re.sub(r"\x1b\[[\d;?]*\w", "", child.before)


def test_a_gate_is_rejected_with_a_comment_and_a_hold_is_declined_then_passed(here):
    first = {"phaseId": "a", "displayName": "设计", "activities": ["note"], "exitHumanActivityId": "gate"}
    project = here.define({"phases": [first | {"autoAdvance": False}, {"phaseId": "b", "activities": ["noisy"]}]})
    child = here.terminal("run", project)
    talk(
        child,
        ("Approve? [y/n]", ""),
        ("Type y or n.", "n"),
        ("Comment", "更短 [b]"),
        ("Rolled back to 设计: 更短 [b]", None),
        ("Approve? [y/n]", "/agents/note/note.txt"),
        ("备注 更短 [b]", "y"),
        ("next phase? [y/n]", "n"),
    )
    code, rest = ending(child)
    assert code == 3
    child = here.terminal(*rest.splitlines()[-1].split()[1:])
    talk(child, ("next phase? [y/n]", "y"), ("[bold]你好[/bold] \\x1b[2J", None))
    assert ending(child)[0] == 0


def test_a_choice_and_a_form_ask_again_until_they_fit(here):
    fields = {
        "count": {"type": "integer", "minimum": 1},
        "code": {"type": "string"},
        "rush": {"type": "boolean", "default": False},
        "note": {"type": "string"},
        "address": {"$ref": "#/$defs/address"},
    }
    schema = {"properties": fields, "required": ["count"], "$defs": {"address": {"required": ["city"]}}}
    activities = [human("size", humanMode="CHOICE", choices=[10, 1]), human("order", humanMode="FORM", schema=schema)]
    child = here.terminal("run", here.define({"activities": activities, "output": "[string(size.value), order.value]"}))
    child.expect(r"flow (\w+)")
    flow_id = child.match[1]
    rest = [("code (", "007"), ("rush (", ""), ("note (", "")]
    talk(
        child,
        ("Choose [#1-#3]", "2"),
        ("Type one of", "1"),
        ("Fill in the form?", "y"),
        ("count (", "0"),
        ("less than the minimum", ""),
        ("count is required", "2"),
        *rest,
        ("address (JSON", "{"),
        ("address is not JSON", "{}"),
        ("'city' is a required property", "y"),
        ("count (", "2"),
        *rest,
        ("address (JSON", '{"city": "北京"}'),
    )
    code, _ = ending(child)
    order = {"count": 2, "code": "007", "rush": False, "address": {"city": "北京"}}
    assert (code, here.json("run", "project", "--resume", flow_id)["output"]) == (0, ["1", order])


def test_an_escalation_shows_each_attempt_and_takes_a_result(here):
    policy = {"retryCount": 1, "retryDelay": 1, "fallbackMode": "HUMAN_ESCALATE"}
    project = here.define({"activities": [{"activityId": "fragile", "config": {"agentConfig": policy}}]})
    child = here.terminal("run", project, "--yes")
    talk(
        child,
        ("Attempt 1: ValueError: broke on attempt 1", None),
        ("Attempt 2: ValueError: broke on attempt 2", None),
        ("Choose [1-4]", "retry"),
        ("broke on attempt 4", None),
        ("Choose [1-4]", "2"),
        ("value (JSON", '{"by": "hand"}'),
    )
    code, rest = ending(child)
    assert (code, rest.split()[-2:]) == (0, ["by:", "hand"])


def test_what_was_typed_for_an_expired_request_does_not_answer_the_next(here):
    activities = [human("first", timeout="1s", onTimeout="APPROVE"), human("second", prompt="And this?")]
    child = here.terminal("run", here.define({"activities": activities}))
    child.expect_exact("Approve? [y/n]")
    child.send("y")
    talk(child, ("The request has expired.", None), ("And this?", None), ("Approve? [y/n]", ""), ("Type y or n.", None))
    child.sendeof()
    code, rest = ending(child)
    assert code == 3
    assert "second (confirm): And this?" in rest


def test_a_request_that_is_withdrawn_ends_its_prompt(here):
    os.mkfifo(here.folder / "cue")
    phase = {"phaseId": "a", "parallel": True, "activities": ["ask", "fail-on-cue"]}
    child = here.terminal("run", here.define({"phases": [phase], "activities": [human("ask")]}))
    child.expect_exact("Approve? [y/n]")
    (here.folder / "cue").write_text("now")
    talk(child, ("The request was withdrawn.", None), ("the cue came", None))
    assert ending(child)[0] == 1


def test_ctrl_c_at_a_prompt_prints_how_to_resume_and_gives_the_cursor_back(here):
    child = here.terminal("run", here.define({"activities": [human("ask")]}))
    child.expect_exact("Approve? [y/n]")
    child.sendintr()
    code, rest = ending(child)
    assert code == 130
    assert "phaseline run project --resume" in rest
    assert child.before.rfind("\x1b[?25h") >= child.before.rfind("\x1b[?25l")


def test_questions_are_asked_in_spite_of_yes(here):
    child = here.terminal("run", here.define({"activities": [{"activityId": "curious"}]}), "--yes")
    talk(
        child,
        ("Which name?", None),
        ("Approve? [y/n]", "y"),
        ("Answer (optional):", "007"),
        ("Answer it?", "y"),
        ("value (whole number)", "few"),
        ("is not of type", "3"),
        ("More?", None),
        ("Approve? [y/n]", "n"),
        ("Comment", "enough"),
    )
    child.expect_exact("True/'007'/None True/3/None False/None/enough")
    assert ending(child)[0] == 0


def test_an_escalation_offers_the_earlier_result(here):
    phases = [{"phaseId": "a", "activities": ["note"], "exitHumanActivityId": "gate"}]
    activities = [{"activityId": "note", "config": {"effect": "ONCE"}}]
    child = here.terminal("run", here.define({"phases": phases, "activities": activities, "output": "note"}))
    talk(
        child,
        ("Approve? [y/n]", "n"),
        ("Comment", "again"),
        ("Its earlier result:", None),
        ("Choose [1-4]", "complete"),
        ("Use its earlier result?", "y"),
        ("Approve? [y/n]", "y"),
    )
    code, rest = ending(child)
    assert (code, "feedback: []" in rest) == (0, True)
    assert (here.folder / "notes.log").read_text() == "ran\n"
