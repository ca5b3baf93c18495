"""moto's S3 server on loopback, with a byte counter and a hook for fault injection."""

import logging
import threading
import uuid

import boto3
from moto.server import create_backend_app
from werkzeug.serving import make_server

KEY_ID, SECRET_KEY = "made-up-key-id", "made-up-secret"


class S3Server:
    """`intercept_request(environ, start_response)` returns a response body, or None to use moto."""

    def __init__(self):
        logging.getLogger("werkzeug").disabled = True
        self.app = create_backend_app("s3")
        self.range_bytes_sent = 0
        self.intercept_request = lambda *_: None
        self.http_server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        threading.Thread(target=self.http_server.serve_forever, args=[0.01], daemon=True).start()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.http_server.port}",
            "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{self.http_server.port}",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "2",
            "no_proxy": "127.0.0.1",
        }

    def create_bucket(self):
        """Create a client and a bucket. Requires the variables in `environment` to be set."""
        self.client = boto3.client("s3")
        self.bucket = uuid.uuid4().hex
        self.client.create_bucket(Bucket=self.bucket)
        self.url = f"s3://{self.bucket}"

    def _handle_request(self, environ, start_response):
        if (response_body := self.intercept_request(environ, start_response)) is not None:
            return response_body
        body = b"".join(self.app(environ, start_response))
        self.range_bytes_sent += len(body) * ("HTTP_RANGE" in environ)
        return [body]

    def put_object(self, key, content):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=content)
        return f"{self.url}/{key}"

    def upload_directory(self, directory):
        for path in filter(lambda path: path.is_file(), directory.rglob("*")):
            self.put_object(str(path.relative_to(directory.parent)), path.read_bytes())
        return f"{self.url}/{directory.name}"

    def get_object(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def list_keys(self):
        listing = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", [])
        return [entry["Key"] for entry in listing if not entry["Key"].endswith("/")]

    def stop_server(self):
        self.http_server.shutdown()
        self.http_server.server_close()
