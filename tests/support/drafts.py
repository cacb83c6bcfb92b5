"""What the scripted model writes when it is asked for a definition."""

from support.models import agent
from support.rig import human, phase


def drafted(tool_set="vfs", **changes):
    activities = [
        agent(
            "write", systemPrompt="Write a greeting.", inputKey="userInput", outputKey="greeting", toolSetName=tool_set
        ),
        agent("send", systemPrompt="Send it.", inputKey="greeting"),
        human("check", prompt="Send {{ greeting }}?"),
    ]
    definition = {
        "definitionId": "greet",
        "inputSchema": {"type": "object", "properties": {"userInput": {"type": "string"}}},
        "phases": [phase("compose", "write", "check"), phase("deliver", "send")],
        "activities": activities,
    }
    notes = [
        {"activityId": "write", "confidence": 0.9, "reason": "It needs files."},
        {"activityId": "send", "confidence": 0.2},
    ]
    return {"definition": definition | changes, "agents": notes}
