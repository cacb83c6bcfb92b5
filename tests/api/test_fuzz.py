"""Schemathesis, on the OpenAPI file of a real server."""

import os
import subprocess
import sys
from pathlib import Path

from phaseline import Client
from support.processes import Server
from support.rig import phase

EXAMPLES = os.environ.get("PHASELINE_TEST_EXAMPLES", "3")


async def test_no_request_gets_a_500(tmp_path):
    with Server(tmp_path) as server:
        async with Client(server.url) as client:
            await client.submit({"definitionId": "d", "phases": [phase("one", exitHumanActivityId="ok")]})
            [request] = (await (await client.start("d", flow_id="f", files={"a.txt": "a"})).wait()).requests
        known = {"flowId": "f", "definitionId": "d", "requestId": request.request_id}
        (tmp_path / "schemathesis.toml").write_text(
            "[parameters]\n"
            + "\n".join(f'"path.{name}" = "{value}"' for name, value in known.items())
            + '\n"query.follow" = false\n"query.wait" = "1ms"\n'
        )
        # One never ends, and the other would call whatever URL was made up.
        skipped = [word for name in ("followAll", "testTool") for word in ("--exclude-operation-id", name)]
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", *skipped]
        command += ["--checks=not_a_server_error", "--phases=fuzzing", "--suppress-health-check=all"]
        command += [f"--max-examples={EXAMPLES}", "--generation-deterministic", "--max-redirects=0"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr + server.log
        print(done.stdout)  # With -s, how many requests it took.
