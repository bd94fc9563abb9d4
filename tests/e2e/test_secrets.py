"""A planted secret reaches whoever needs it, and occurs in no file, output, manifest or parameter."""

import json
import textwrap

import pytest
import yaml

from tests.support import samples, steps, tiny_models
from tests.support.command import ROOT, trainlane
from trainlane import client
from trainlane.errors import InputError

SECRET = "Pl4nted5ecret"
VARIABLES = {
    "HTTPS_PROXY": f"http://user:{SECRET}@127.0.0.1:9",
    "FTP_PROXY": f"user:{SECRET}@127.0.0.1:9",
    "PGPASSWORD": SECRET,
    "AZURE_STORAGE_KEY": SECRET,
    "HF_TOKEN": SECRET,
    "ALL_PROXY": f"http://user:2024/{SECRET}@127.0.0.1:9",
    "AWS_SECRET_ACCESS_KEY": f"/{SECRET}/K7MDENG",
    "DB_PASSWORD": f"${SECRET}",
    "MY_SERVICE_KEY": SECRET,
    "CONFIG": f'(config {{"password": "{SECRET}"}})',
    "STORE": f"AccountName=a;AccountKey={SECRET}",
    "DATABASE": f"postgresql://user:{SECRET}@db/main",
}
# These can travel beside the settings where nodes inherit the environment.
CARRIED = [
    *(f"cluster.env.{name}={value}" for name, value in VARIABLES.items()),
    *(f"data.source=http://127.0.0.1:9/a.tgz?{name}={SECRET}" for name in ("jwt", "code", "sig", "api_key")),
    f"data.source=http://user:{SECRET}@127.0.0.1:9/a.tgz",
    f"data.source=http://127.0.0.1:9/get?url=https%3A%2F%2Fh%2Fa%3Fsig%3D{SECRET}",
    f"model.name=http://127.0.0.1:9/model.tgz?Signature={SECRET}",
    f"model.weights=http://{SECRET}@127.0.0.1:9/w.pth",
    f"train.script=-m main --data=http://127.0.0.1:9/a?token={SECRET}",
]
REFUSED = [
    f"data.source=s3://KEY:{SECRET}/+x@bucket/set",
    f"data.source=hf://user:{SECRET}@datasets/a/b",
    f"model.weights=hf://user:{SECRET}@a/b",
    f"gate.copy_to=s3://KEY:{SECRET}@bucket/models",
    f"cluster.image=docker://user:{SECRET}@example.invalid/image",
    f"train.script=-m main --hf-token {SECRET}",
    f"train.script=-m main --db_password={SECRET}",
    f"slurm.setup=export https_proxy=user:{SECRET}@proxy:3128",
    f"train.script=-m main --proxy user:{SECRET}@proxy:3128",
    f"cluster.pod_patch.metadata={{annotations: {{password: {SECRET}}}}}",
    f"slurm.setup=export WANDB_API_KEY={SECRET}",
    f"cluster.pod_patch={{spec: {{containers: [{{name: pytorch, env: [{{name: DB_PASS, value: {SECRET}}}]}}]}}}}",
    f"cluster.annotations.hook=https://example.invalid/?token={SECRET}",
    f"train.epochs=https://user:{SECRET}@example.invalid",
    f"https://user:{SECRET}@example.invalid",
]


def leaks(folder):
    return [name for name, content in samples.files_of(folder).items() if SECRET in name or SECRET.encode() in content]


def test_a_published_script_run_gets_its_secrets_and_stores_none(space, web, tmp_path):
    script = """
        import json, os, sys, urllib.request
        names = os.environ["NAMES"].split()
        print("careless:", *(os.environ[name] for name in names), sys.argv)
        open(os.environ["TRAINLANE_OUTPUT"] + "/model", "wb").write(urllib.request.urlopen(sys.argv[1]).read())
        if not os.path.exists("failed"):
            open("failed", "w")
            raise ValueError("wrong password " + os.environ["PGPASSWORD"])
        json.dump({"length": sum(len(os.environ[name]) for name in names)}, open(os.environ["TRAINLANE_METRICS"], "w"))
    """
    samples.write(tmp_path / "code", {"main.py": textwrap.dedent(script), "mine.yaml": "data.kind: files"})
    given = [f"cluster.env.{name}={value}" for name, value in (VARIABLES | {"NAMES": " ".join(VARIABLES)}).items()]
    given += [f"data.source={web.put('/rows.csv', b'a,b')}?code={SECRET}", "gate.metric=length", "gate.min=1"]
    given += [f"train.script=main.py {web.put('/start', b'weights')}?jwt={SECRET}"]
    where = ["--workspace", space.root]
    shown = [trainlane("run", tmp_path / "code/mine.yaml", *given, "--name", "x", *where)]
    shown += [trainlane(*words, *where) for words in (["report", "x"], ["runs", "--json"])]
    log = "\n".join(client.logs("x", workspace=space.root))

    assert [path for _, path, _ in web.transfers] == [f"/rows.csv?code={SECRET}", *[f"/start?jwt={SECRET}"] * 2]
    assert client.models(workspace=space.root)[0].evaluation == {"length": sum(map(len, VARIABLES.values()))}
    assert "wrong password ***" in shown[0].stdout and "careless: http://127.0.0.1:9" in log
    assert not leaks(space.root) and not any(SECRET in done.stdout + done.stderr for done in shown)


def test_a_language_model_at_a_signed_url(space, web, tmp_path, monkeypatch, capfd):
    url = web.put("/base.tgz", samples.tar_bytes(samples.files_of(tiny_models.make(tmp_path / "tiny"))))
    given = [f"data.source={tiny_models.counting(tmp_path / 'rows', 8)}", "data.max_seq_length=64", "train.max_steps=1"]

    def in_this_process(arguments, variables, log):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert SECRET not in json.dumps(arguments)
        print(steps.run(space, arguments["name"], recipe=arguments["recipe"]).events)

    monkeypatch.setattr(client.here, "drive", in_this_process)
    client.run("lora", [*given, f"model.name={url}?Signature={SECRET}", "gate.metric=loss"], workspace=space.root)
    assert web.transfers[0][1].endswith(SECRET) and client.models(workspace=space.root)
    assert not leaks(space.root) and SECRET not in "".join(capfd.readouterr())


@pytest.mark.parametrize("override", CARRIED + REFUSED)
def test_no_route_reaches_a_server_a_manifest_or_a_step(kfp_server, space, tmp_path, override):
    given = ["cluster.image=image", override, "gate.metric=loss"]
    for call in (
        lambda: client.Server(kfp_server.url).submit("quickstart", given),
        lambda: client.compile("quickstart", given, output=tmp_path / "pipeline.yaml"),
    ):
        with pytest.raises(InputError) as refusal:
            call()
        assert SECRET not in str(refusal.value)
    assert not kfp_server.tokens_seen and not leaks(tmp_path)
    for launcher in ("pytorchjob", "trainjob", "slurm", "local"):
        try:
            shown = client.render("quickstart", [*given, f"cluster.launcher={launcher}"])
        except InputError as error:
            shown = str(error)
        assert SECRET not in shown
    planned = steps.Stepwise(space, "run", *given)  # as `kfp run submit` would start it
    planned.step()
    assert planned.code == 2 and SECRET not in str(planned.events) and not leaks(tmp_path)


@pytest.mark.parametrize("override", REFUSED)
def test_what_cannot_be_carried_is_refused_here_too(space, override):
    for call in (client.run, client.prepare, client.doctor):
        with pytest.raises(InputError) as refusal:
            call("quickstart", [override, "gate.metric=loss"], workspace=space.root)
        assert SECRET not in str(refusal.value) and not space.root.exists()


def test_the_doctor_stores_and_shows_none(space):
    diagnosis = client.doctor("quickstart", [f"cluster.env.NCCL_AUTH_TOKEN={SECRET}"], workspace=space.root, here=True)
    assert SECRET not in diagnosis.model_dump_json()


def test_an_imported_manifest_leaves_them_out(tmp_path):
    job = yaml.safe_load((ROOT / "tests/manifests/resnet.yaml").read_text())
    for replica in job["spec"]["pytorchReplicaSpecs"].values():
        container = replica["template"]["spec"]["containers"][0]
        container["env"] = [{"name": name, "value": value} for name, value in VARIABLES.items()]
        container["command"] = [
            "sh",
            "-c",
            f"curl http://u:{SECRET}@h/x; python a.py --token {SECRET} --pwd_key={SECRET}",
        ]
        container.pop("args", None)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    shown = trainlane("import", tmp_path / "job.yaml")
    assert SECRET not in shown.stdout + shown.stderr and "PGPASSWORD" in shown.stderr


def test_the_report_of_a_run_that_stored_one_does_not_show_it(space, digits):
    run = steps.run(space, "old", f"data.source={digits}", "model.name=mnist-cnn", "train.max_steps=1").run
    stored = yaml.safe_load(run.settings.read_text())
    stored["cluster"]["env"], stored["data"]["source"] = VARIABLES, f"https://h/x?jwt={SECRET}"
    run.settings.write_text(yaml.safe_dump(stored))
    page = client.report("old", workspace=space.root)
    assert "PGPASSWORD" in page.html and SECRET not in page.html + page.text


@pytest.mark.parametrize(
    "override",
    [
        "cluster.env={NCCL_IB_PKEY: '0x8001', TOKENIZERS_PARALLELISM: 'false', MAX_TOKENS: '4096', CACHE_KEY: night}",
        "cluster.env={GOOGLE_APPLICATION_CREDENTIALS: /run/key.json, HTTPS_PROXY: 'http://proxy:3128', PWD: here}",
        "train.script=-m main --tokenizer gpt2 --pad_token PAD --use_auth_token --sort-key=length --token $HF_TOKEN",
        "train.script=-m main --data https://example.invalid/a?design=2&author=me --max_new_tokens=4096",
        "train.script=-m main --checkpoint_key teacher --initializer_token toy --max_token 4096 data.answer_key=answer",
        "train.script=-m main --missing-key layer1.0.weight --token /run/secrets/token",
        "data.source=s3://lake/images/date_key=2026-01-01/",
        "slurm.setup=export HF_TOKEN=$(cat ~/token) WANDB_API_KEY=$my_key",
        "cluster.volumes={/run/keys: {secret: {secretName: my-keys}}}",
        "cluster.tolerations=[{key: nvidia.com/gpu, value: present}]",
        "data.secret=my-data-connection",
    ],
)
def test_what_is_no_secret_passes(tmp_path, override):
    assert client.compile("quickstart", [override], image="image", output=tmp_path / "pipeline.yaml").exists()


@pytest.mark.parametrize(
    "line",
    [
        "step 1 ms/token=12.5 pass=0.93 acc_token=0.912 missing_key=fc.weight token=3.25",
        "Arguments(hub_token=None) read /data/date_key=2026-01-01/part-0.parquet",
        "{'eos_token': '</s>', 'label_key': 'label'} data.secret=my-connection",
    ],
)
def test_an_ordinary_line_of_a_log_stays_as_it_is(line):
    assert str(InputError(line)) == line
