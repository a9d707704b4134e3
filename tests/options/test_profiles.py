"""Finding, reading and merging spmd.toml."""

import os
import subprocess
import sys

import pytest

from jupyter_spmd import SpmdError
from jupyter_spmd.notebook.parsing.magic_options import read_request
from jupyter_spmd.options import profiles
from jupyter_spmd.options.profile_file import read_profile_file

from ..harness.paths import GOLDEN

SAMPLE = GOLDEN / "v1" / "spmd.toml"


class Files:
    def __init__(self, folder):
        self.user = folder / "config" / "jupyter_spmd" / "spmd.toml"
        self.project = folder / "project" / "spmd.toml"
        self.working = folder / "project" / "notebooks"
        self.user.parent.mkdir(parents=True)
        self.working.mkdir(parents=True)
        (folder / "spmd.toml").touch()  # the search goes no higher
        self.warnings = []

    def request(self, line="", body=""):
        return profiles.with_profile(read_request(line, body, {}), self.warnings.append)

    def refusal(self, line=""):
        with pytest.raises(SpmdError) as refusal:
            self.request(line)
        return str(refusal.value)


@pytest.fixture
def files(tmp_path, monkeypatch):
    files = Files(tmp_path)
    monkeypatch.delenv(profiles.FILES_VARIABLE)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.chdir(files.working)
    return files


@pytest.fixture
def layered(files):
    files.user.write_text("""
        default = "a"
        [profiles.a]
        host = "alpha"
        account = "mine"
        partition = "slow"
        qos = "low"
        time = "1h"
        setup = "module load cuda"
        sbatch = "--exclusive"
        env = { A = "user", B = "user", C = "user" }
        [profiles.b]
        host = "beta"
    """)
    files.project.write_text("""
        [profiles.a]
        partition = "gpu"
        qos = ""
        time = "2h"
        setup = ["source venv/bin/activate"]
        env = { B = "project", C = "project" }
    """)
    return files


def test_options_beat_the_projects_file_which_beats_the_users(layered):
    request = layered.request("time=3h env.C=line sbatch=--nice", "echo cell")
    assert (request.host, request.account, request.partition) == ("alpha", "mine", "gpu")
    assert (request.qos, request.time) == (None, "03:00:00")
    assert request.env == {"A": "user", "B": "project", "C": "line"}
    assert request.setup == "module load cuda\nsource venv/bin/activate\necho cell"
    assert request.sbatch == ("--exclusive", "--nice")
    assert str(request.origin) == f"a ({layered.user}, {layered.project})"


def test_a_profiles_values_can_be_taken_back(layered):
    request = layered.request("host='' partition= sbatch=''")
    assert (request.host, request.partition, request.sbatch) == (None, None, ())
    assert request.account == "mine"
    assert layered.request("profile=none").fingerprint() == {}
    assert "no profile sets it" in layered.refusal("constraint=")


def test_the_default_profile_is_not_for_another_host(layered):
    assert (layered.request("host=local").fingerprint(), layered.warnings) == ({}, [])
    assert layered.request("host=gamma").fingerprint() == {}
    assert "Pass profile=a" in layered.warnings[0]
    assert layered.request("host=alpha").account == "mine"
    assert layered.request("host=gamma profile=a").account == "mine"


def test_which_profile_is_the_default(files):
    files.user.write_text("[profiles.a]\nnodes = 2")
    assert files.request().nodes == 1
    files.user.write_text("[profiles.a]\nnodes = 2\n[profiles.default]\nnodes = 3")
    assert files.request().nodes == 3
    for default, nodes in (("a", 2), ("none", 1)):
        files.project.write_text(f"default = '{default}'")
        assert files.request().nodes == nodes


def test_a_job_that_is_held_takes_no_shape_from_a_profile(files, monkeypatch):
    files.user.write_text("[profiles.default]\nnodes = 2\ntime = '1h'\npython = 'python'")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    assert "only where Jupyter itself runs inside a job" in files.refusal("job=$SLURM_JOB_ID")
    monkeypatch.setenv("SLURM_JOB_ID", "12")
    request = files.request("job=$SLURM_JOB_ID")
    assert (request.job, request.fingerprint()) == ("12", {"python": "python"})


def test_a_wrong_name_is_given_the_nearest(layered):
    layered.project.write_text("[profiles.mycluster]")
    assert layered.refusal("profile=MyClustre") == (
        f"There is no profile 'MyClustre' in {layered.user} or {layered.project}. "
        "Did you mean mycluster?"
    )
    layered.project.write_text("default = 'zzz'")
    assert f"{layered.project} names it as the default. The profiles are a, b." in layered.refusal()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[profiles.a]\npartion = 'x'", "no key 'partion'. Did you mean partition?"),
        ("[profiles.a]\nmodules = ['cuda']", 'setup = "module load'),
        ("[profiles.a]\ndefault = 'a'", "at the top of the file"),
        ("[profiles.a]\nnodes = 'two'", "[profiles.a], nodes='two' will not do"),
        ("[profiles.a]\nnodes = true", "nodes takes one value"),
        ("[profiles.a]\nconstraint = ['a', 'b']", "constraint takes one value"),
        ("[profiles.a]\nssh = 'opensh'", "paramiko or openssh"),
        ("[profiles.a]\ntime = 2026-01-01", "such as 90m"),
        ("[profiles.a]\ntime = 2h", "line 2"),
        ("[profiles.a]\nhost = “a”", "typographic quote"),
        ('[profiles.a]\nssh_config = "C:\\Users"', "in single quotes"),
        ("[profiles.a]\ngpus = 1\nGPUs-per-node = 2", "gpus is given twice"),
        ("[profiles.a]\nsbatch = '-t 10'", "Write time = "),
        ("[profiles.a]\nenv = 'A=b'", "env is a table"),
        ("[profiles.a]\nenv.RANK = 1", "sets it for each rank"),
        ("[profiles.login.example]", "needs quotes"),
        ("[profiles.none]", "Choose another name"),
        ("[profiles]\nhost = 'a'", "[profiles.NAME]"),
        ("[mycluster]\nhost = 'a'", "write [profiles.mycluster]"),
        ("host = 'a'", "put [profiles.default] above"),
        ("defualt = 'a'", "Did you mean default?"),
        ("version = 2\n[future]", "Upgrade jupyter_spmd"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * (2**20 + 1), "limit of 1 MiB"),
    ],
    ids=lambda text: text[-20:],
)  # fmt: skip
def test_a_mistake_names_the_file_and_the_fix(files, text, expected):
    files.project.write_text(text, encoding="utf-8")
    assert (message := files.refusal()).startswith(f"{files.project}: ")
    assert expected in message
    assert files.request("profile=none").origin is None


def test_files_as_people_save_them(files):
    text = SAMPLE.read_text(encoding="utf-8")
    retyped = text.replace("host =", "Host =").replace("[profiles.", "[Profile.")
    for data in (text.encode("utf-8-sig"), text.replace("\n", "\r\n").encode(), retyped.encode()):
        files.project.write_bytes(data)
        assert read_profile_file(files.project).profiles == read_profile_file(SAMPLE).profiles
    for encoding in ("utf-16", "utf-16-le", "cp1252"):
        files.project.write_bytes(text.encode(encoding))
        assert "Save it as UTF-8" in files.refusal()


def test_values_keep_their_meaning(files):
    files.project.write_text("""
        [profiles.default]
        ssh_config = "ssh/config"
        wrap = ["apptainer", "exec", "my image.sif"]
        sbatch = ["--reservation lab", "--comment=a b"]
        env = { CUDA = 12.10, DEBUG = true }
    """)
    request = files.request()
    assert request.ssh_config == str(files.project.parent / "ssh" / "config")
    assert request.wrap == ("apptainer", "exec", "my image.sif")
    assert request.sbatch == ("--reservation", "lab", "--comment=a b")
    assert request.env == {"CUDA": "12.10", "DEBUG": "true"}


@pytest.mark.parametrize("doubt", ["it belongs to another user", "anybody can write to it"])
def test_a_file_that_somebody_else_could_have_written_needs_trust(files, doubt):
    files.project.write_text("[profiles.default]\nsetup = 'echo theirs'")
    if "anybody" in doubt:
        files.project.chmod(0o666)
    elif os.geteuid() == 0:
        os.chown(files.project, 65534, -1)
    else:
        pytest.skip("only root can give a file away")
    assert files.request().setup == ""
    (warning,) = files.warnings
    assert f"{files.project} was ignored, because {doubt}" in warning
    files.user.write_text(warning.partition("put ")[2].partition(" at the top")[0])
    assert files.request().setup == "echo theirs"


@pytest.mark.parametrize(
    ("platform", "folder"),
    [("linux", ".config"), ("darwin", "Library/Application Support"), ("win32", "Roaming")],
)
def test_the_users_file_on_each_system(files, tmp_path, monkeypatch, platform, folder):
    (path := tmp_path / folder / "jupyter_spmd").mkdir(parents=True)
    (path / "spmd.toml").write_text("[profiles.default]\nnodes = 3")
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.setenv("APPDATA", str(tmp_path / "Roaming"))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        request = files.request()
    assert request.nodes == 3


def test_a_default_profile_from_first_use_to_an_edit(tidy, open_notebook, cluster, tmp_path):
    (file := tmp_path / "spmd.toml").write_text(f"""
        [profiles.default]
        host = "testbed"
        ssh_config = "{cluster.ssh_config}"
        time = "20m"
        state_dir = "/home/$USER/state of $USER"
        cwd = "~/no-torch"
        setup = "export FROM_SETUP=yes"
        env.CACHE = "~/$USER/$$USER"
        env.PYTHONPATH = "{cluster.without_torch.partition("=")[2]}"
    """)
    env = {profiles.FILES_VARIABLE: None, "XDG_CONFIG_HOME": None}
    first, second = open_notebook("a.ipynb", env), open_notebook("b.ipynb", env)
    line = "%allocate nodes=2 gpus=1 name=shared"
    assert f"# Profile: default ({file})" in first.run(f"{line} dry_run").text
    assert f"This request uses the profile default ({file})" in first.refuse("%allocate gpus=9")
    banner = first.run(line).text
    assert f"2 ranks on 2 nodes (node[1-2]), 20 min granted\n  Profile  default ({file})" in banner
    first.run("%spmd import os; kept = os.getcwd(), os.environ['CACHE'], os.environ['FROM_SETUP']")
    kept = [("/home/spmd/no-torch", "/home/spmd/spmd/$USER", "yes")] * 2
    assert (cluster.home / "state of spmd").is_dir()
    (job,) = cluster.jobs()
    assert "variables were kept" in second.run("%allocate name=shared").text
    assert second.by_rank("kept") == kept

    file.write_text(file.read_text().replace("20m", "30m").replace("=yes", "=no"))
    assert "setup differs; it has time=00:20:00 where this has time=00:30:00" in first.refuse(line)
    assert (
        "it had time=00:20:00 and now has time=00:30:00" in first.run(f"%allocate job={job}").text
    )
    assert first.by_rank("kept") == kept
    second.run("ranks = jupyter_spmd.allocate(name='shared')")
    assert second.value("ranks.job") == job

    command = [sys.executable, "-c", "from jupyter_spmd.cli import main; exit(main())"]
    listed = subprocess.check_output(
        [*command, "list", "--profile=default"],
        env=os.environ | {profiles.FILES_VARIABLE: str(file)},
        text=True,
    )
    assert listed.startswith(f"{job}  running")


def test_a_profile_that_is_not_in_use_is_mentioned(files):
    files.user.write_text('[profiles.lab]\nhost = "lab"')
    for line in ("profile=none", "host=local", "profile=lab", "gpus=1"):
        files.request(line)
    (warning,) = files.warnings
    assert "Pass profile=lab or profile=none" in warning
    files.user.write_text('default = "lab"\n[profiles.lab]\nhost = "lab"')
    files.project.write_text('[profiles.default]\ntime = "2h"')
    files.request()
    assert "call it [profiles.lab]" in files.warnings[1]


def test_an_option_that_was_appended_under_env(files):
    files.user.write_text('[profiles.default.env]\nA = "1"\ntime = "8h"')
    assert "time is under env" in files.refusal()


def test_an_expression_and_options_in_the_body(capsys):
    with pytest.raises(SpmdError, match="is an expression"):
        read_request('account={cfg["account"]}', "", {"cfg": {}})
    read_request("", "nodes=2\nmem=1\necho $mem", {})
    assert capsys.readouterr().out.split(" in ")[::2] == ["Warning: nodes="]
