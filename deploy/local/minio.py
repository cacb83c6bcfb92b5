"""MinIO, as the S3 server."""

from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from deploy.local.cache import minio_program
from deploy.local.process import HOST, Process, free_port

ACCESS_KEY, SECRET_KEY = "testkey", "testsecret"
MINIO_VARIABLES = {
    "MINIO_ROOT_USER": ACCESS_KEY,
    "MINIO_ROOT_PASSWORD": SECRET_KEY,
    "MINIO_UPDATE": "off",
    "MINIO_CALLHOME_ENABLE": "off",
    "MINIO_BROWSER": "off",
}


def aws_variables(endpoint: str) -> dict[str, str]:
    """With these, a client talks to this server alone, and looks for no metadata server."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Minio(Process):
    def __init__(self, folder: Path) -> None:
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.environment = aws_variables(self.url)
        """For its clients."""
        flags = ["--certs-dir", "certs", "--address", f"{HOST}:{self.port}", "--quiet"]
        super().__init__(folder, [minio_program(), "server", "data", *flags], environment=MINIO_VARIABLES)

    def _is_ready(self) -> bool:
        try:
            with closing(HTTPConnection(HOST, self.port, timeout=2)) as connection:
                connection.request("GET", "/minio/health/cluster")
                return connection.getresponse().status == 200
        except (OSError, HTTPException):
            return False
