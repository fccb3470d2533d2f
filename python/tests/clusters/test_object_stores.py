"""The mirror on MinIO, Azurite and GlusterFS, and with the real AWS CLI."""

import base64
import hashlib
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
import uuid
from email.utils import formatdate
from hmac import digest

import mock_store
import object_stores
import pytest
import seaweed
import stepkeep
from mirror_jobs import AnyPlace, AnyServer, assert_straight, attempt, digests, stopped, until

pytestmark = pytest.mark.cluster

# The network is the tests' own, so these ports are free.
MINIO, AZURITE = "127.0.0.1:19000", "127.0.0.1:19001"
KEY, SECRET = "someone", "c29tZW9uZSdzIHNlY3JldA=="


def serve(command, address, folder, **variables):
    with (folder / "log").open("ab") as log:
        env = seaweed.without_clouds() | variables
        process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
    host, port = address.split(":")

    def listens():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    until(listens)
    return process


class Minio:
    def __init__(self, folder):
        self.folder = folder
        (folder / "data" / "bucket").mkdir(parents=True)

    def start(self):
        self.process = serve(
            [object_stores.MINIO, "server", "--address", MINIO, "--certs-dir", "certs", "data"],
            MINIO,
            self.folder,
            MINIO_ROOT_USER=KEY,
            MINIO_ROOT_PASSWORD=SECRET,
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
        )


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    server = Minio(tmp_path_factory.mktemp("minio"))
    server.start()
    return server


class TestMinio(AnyServer):
    @pytest.fixture
    def url(self, minio, cloud):
        cloud(AWS_ENDPOINT_URL=f"http://{MINIO}")
        cloud(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
        return f"s3://bucket/{uuid.uuid4().hex}"

    @pytest.fixture
    def stored(self, minio, url):
        return lambda: digests((minio.folder / "data" / url.removeprefix("s3://")).rglob("*"))

    @pytest.fixture
    def secret(self):
        return "AWS_SECRET_ACCESS_KEY"

    def test_500_opens_all_succeed_with_no_wait(self, root, url, caplog):
        for done in range(500):
            with (
                pytest.raises(stepkeep.Stopped),
                stepkeep.Run(root, 501, mirror=url) as run,
            ):
                assert run.cursor == done
                for step in run:
                    step.skip()
                    run.request_stop()
            shutil.rmtree(root)
        assert not caplog.text

    def test_resume_waits_for_the_server_to_come_back(self, root, url, minio, start):
        stopped(root, url, 2)
        minio.process.kill()
        minio.process.wait()
        try:
            job = "with stepkeep.Run('new', 6, mirror=sys.argv[1]) as run: print(run.cursor)"
            process = start(job, url)
            assert f"at http://{MINIO}" in process.stderr.readline()
        finally:
            minio.start()
        assert process.communicate()[0] == "2\n"


def azure(method, path, query):
    """A request with a shared key. `query` must be sorted."""
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    pairs = [f"{name}:{value}" for name, value in headers.items()]
    fields = [f"{name}:{value}" for name, value in query.items()]
    text = "\n".join([method, *[""] * 11, *pairs, f"/{KEY}/{KEY}/{path}", *fields])
    signature = base64.b64encode(digest(base64.b64decode(SECRET), text.encode(), "sha256"))
    headers["Authorization"] = f"SharedKey {KEY}:{signature.decode()}"
    url = f"http://{AZURITE}/{KEY}/{path}?" + "&".join(f"{k}={v}" for k, v in query.items())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return opener.open(urllib.request.Request(url, None, headers, method=method)).read().decode()


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    host, port = AZURITE.split(":")
    command = [object_stores.AZURITE, "--blobHost", host, "--blobPort", port, "--disableTelemetry"]
    folder = tmp_path_factory.mktemp("azurite")
    serve(command, AZURITE, folder, AZURITE_ACCOUNTS=f"{KEY}:{SECRET}")
    azure("PUT", "container", {"restype": "container"})


class TestAzurite(AnyServer):
    @pytest.fixture
    def url(self, azurite, cloud):
        fields = f"AccountName={KEY};BlobEndpoint=http://{AZURITE}/{KEY}"
        cloud(AZURE_STORAGE_CONNECTION_STRING=fields, AZURE_STORAGE_KEY=SECRET)
        return f"az://container/{uuid.uuid4().hex}"

    @pytest.fixture
    def stored(self, url):
        query = {"comp": "list", "prefix": url.rpartition("/")[2], "restype": "container"}
        return lambda: digests(azure("GET", "container", query).split("</Name>"))

    @pytest.fixture
    def secret(self):
        return "AZURE_STORAGE_KEY"


class TestGluster(AnyPlace):
    @pytest.fixture
    def hosts(self, gluster):
        name = uuid.uuid4().hex
        return [gluster.a / name, gluster.b / name]

    @pytest.fixture
    def url(self, hosts):
        return f"file://{hosts[0]}"

    @pytest.fixture
    def stored(self, hosts):
        return lambda: digests(hosts[0].rglob("*"))

    def test_quick_handovers_between_hosts_lose_no_mirrored_step(self, root, hosts, start):
        # A listing caches the sizes of files that are still being written.
        watch = """
            while True:
                for folder, _, names in os.walk(sys.argv[1]):
                    for name in names:
                        os.path.exists(os.path.join(folder, name))
        """
        for host in hosts:
            start(watch, host)
        for turn in range(60):
            with (
                pytest.raises(stepkeep.Stopped),
                stepkeep.Run(root, 999, mirror=hosts[turn % 2]) as run,
            ):
                assert run.cursor == 2 * turn
                for step in run:
                    run.state["noise"] = os.urandom(300_000)
                    if step.index % 2:
                        run.request_stop()
            assert run.mirrored == 2 * turn + 2
            shutil.rmtree(root)

    def test_writer_on_the_other_host_is_fenced(self, tmp_path, hosts):
        def take_over(run):
            if run.cursor == 2:
                until(lambda: run.mirrored == 2)
                stopped(tmp_path / "second", hosts[1], 3)

        with pytest.raises(stepkeep.Fenced):
            attempt(tmp_path / "first", hosts[0], after=take_over)
        assert attempt(tmp_path / "third", hosts[0]) == 3
        assert_straight(tmp_path / "third")

    def test_pull_from_the_other_host_sees_no_damage_beside_a_live_run(self, root, hosts, start):
        job = """
            with stepkeep.Run("live", 3000, mirror=sys.argv[1]) as run:
                for step in run:
                    run.state["noise"] = os.urandom(300_000)
                    while run.mirrored < run.cursor:
                        time.sleep(0.01)
                    time.sleep(0.1)
                    if step.index == 1:
                        print("mirrored")
        """
        live = start(job, hosts[0])
        assert live.stdout.readline() == "mirrored\n"
        cursors = []
        for _ in range(60):
            pull = [sys.executable, "-m", "stepkeep", "pull", root, hosts[1], "--max-wait=0"]
            pulled = subprocess.run(pull, capture_output=True, text=True)
            assert (pulled.returncode, pulled.stderr) == (0, "")
            cursors.append(stepkeep.load(root).cursor)
        assert live.poll() is None and cursors[0] < cursors[-1]


class TestAwsCli:
    @pytest.fixture
    def config(self, tmp_path, cloud):
        # The command alone, and not the Python beside it.
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin" / "aws").symlink_to(object_stores.AWS)
        cloud(HOME=tmp_path, PATH=f"{tmp_path}/bin:{os.environ['PATH']}", AWS_PROFILE="work")
        return tmp_path / "aws-config"

    @pytest.mark.parametrize(
        "source",
        [
            f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}",
            "role_arn = arn:aws:iam::123456789012:role/quantize\nsource_profile = keys",
        ],
        ids=["keys", "role"],
    )
    def test_profile(self, root, minio, config, source):
        keys = f"[profile keys]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}"
        place = f"region = us-east-1\nendpoint_url = http://{MINIO}"
        config.write_text(f"{keys}\n[profile work]\n{place}\n{source}\n")
        url = f"s3://bucket/{uuid.uuid4().hex}"
        stopped(root, url, 2)
        assert attempt(root.parent / "other", url) == 2

    def test_sso_asks_for_a_login_and_then_works(self, tmp_path, root, config):
        def portal(request):
            if request.bucket == "federation":
                assert request.headers["x-amz-sso_bearer_token"] == "token"
                keys = {"accessKeyId": KEY, "secretAccessKey": "x", "sessionToken": "y"}
                keys["expiration"] = int(time.time() + 3600) * 1000
                return 200, {}, json.dumps({"roleCredentials": keys}).encode()

        with mock_store.S3() as server:
            server.fault, page = portal, f"{server.endpoint}/start"
            config.write_text(
                f"[profile work]\nendpoint_url = {server.endpoint}\nsso_start_url = {page}\n"
                "sso_region = us-east-1\nsso_account_id = 123456789012\nsso_role_name = quantize\n"
            )
            with pytest.raises(stepkeep.StorageError, match="aws sso login"):
                attempt(root, "s3://bucket/run")
            (cache := tmp_path / ".aws/sso/cache").mkdir(parents=True, exist_ok=True)
            login = {"accessToken": "token", "expiresAt": "2999-01-01T00:00:00Z"}
            (cache / f"{hashlib.sha1(page.encode()).hexdigest()}.json").write_text(
                json.dumps(login)
            )
            stopped(root, "s3://bucket/run", 2)
            assert attempt(tmp_path / "other", "s3://bucket/run") == 2


def test_private_certificate_is_refused_at_once_unless_the_bundle_has_it(tmp_path, root, cloud):
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out bundle.pem -subj /CN=store "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE"
    )
    subprocess.run(request.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "bundle.pem", tmp_path / "key.pem")
    server = mock_store.S3()
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    with server:
        cloud(AWS_ENDPOINT_URL=server.endpoint.replace("http", "https"))
        cloud(AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
        with pytest.raises(stepkeep.StorageError, match="certificate") as refusal:
            attempt(root, "s3://bucket/run")
        assert "waiting" not in str(refusal.value)
        cloud(AWS_CA_BUNDLE=tmp_path / "bundle.pem")
        stopped(root, "s3://bucket/run", 2)
        assert attempt(tmp_path / "other", "s3://bucket/run") == 2
