"""What a PyTorchJob's container runs, as settings: the program, its variables and its number of processes."""

import posixpath
from pathlib import PurePosixPath

from trainlane import console
from trainlane.compat import flags, manifest_command, translate
from trainlane.compat.manifest_command import Start, quoted
from trainlane.compat.manifest_fields import CONTAINER, JOB, Draft, Fields
from trainlane.compat.manifest_launchers import Launch
from trainlane.compat.manifest_variables import Variables
from trainlane.errors import InputError
from trainlane.workspace.layout import MOUNT

_ENTRY_POINT = ["-m", "trainlane.compat.entrypoint"]
_OUTPUT = "the output now goes to runs/NAME/model in the workspace"
_EACH_GPU = ("", "auto", "gpu")


def _count(text: str) -> int:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 10 else 0


def _of_accelerate(launch: Launch, nodes: int, gpus: int) -> str:
    """It counts the processes of all machines, whose number may be in a file that we cannot see."""
    text = launch.options.get("num-processes", "")
    total = _count(text)
    machines = _count(launch.options.get("num-machines", "")) or (1 if total <= gpus else nodes)
    return str(total // machines) if total and total % machines == 0 else text and f"{text} in all"


def _processes(launch: Launch | None, operators: str, variables: Variables, gpus: int, draft: Draft) -> int:
    """`operators` is what the operator tells torchrun. No other launcher listens to that."""
    now = f"so a node gets {'one for each GPU' if gpus else 'one'}; cluster.procs_per_node sets it"
    if launch is None:
        asked = variables.known.get("NPROC_PER_NODE") or operators
    elif launch.launcher == "python":
        if gpus > 1 or _count(operators) > 1:
            draft.note(
                f"the command starts Python once in each pod, so a node has one process, with "
                f"{console.count(gpus, 'GPU')} and LOCAL_RANK=0; for more, set cluster.procs_per_node"
            )
        return 1
    elif launch.launcher == "accelerate":
        asked = _of_accelerate(launch, draft.values["cluster.nodes"], gpus)
    elif launch.launcher == "deepspeed":
        asked = launch.options.get("num-gpus") or launch.options.get("num-accelerators", "")
    elif launch.is_torchrun:
        asked = launch.options.get("nproc-per-node", operators)
    else:
        draft.note(f"the number of processes was left to {launch.launcher}, {now}")
        return gpus or 1
    if not _count(asked) and not (launch and gpus and asked in _EACH_GPU):
        given = f"is {quoted([asked])}" if asked else "is not in the manifest"
        draft.note(f"the number of processes {given}, {now}")
    return _count(asked) or gpus or 1


def _carry_options(launch: Launch, variables: Variables, draft: Draft) -> None:
    if launch.launcher == "accelerate" and (precision := launch.options.get("mixed-precision")):
        variables.export("ACCELERATE_MIXED_PRECISION", precision)
    if written := [word for word in launch.written if word != "-u"]:  # our Python has that too
        shown = ", ".join(quoted(word.split(" ", 1)) for word in written)
        draft.note(f"{launch.launcher}'s {shown}: not passed on, as Trainlane starts torchrun itself")
    if launch.wrapper:
        draft.note(f"{quoted(launch.wrapper)} before the program: left out; the nodes start the program directly")
    if launch.launcher != "python" and not launch.is_torchrun:
        draft.note(f"torchrun replaces {launch.launcher}, whose configuration is not read: set that in the script")
    if launch.passes_local_rank:
        draft.note(f"{launch.launcher} gave the script --local_rank; now it must read the variable LOCAL_RANK")


def _by_flags(program: list[str], draft: Draft) -> translate.Translation | None:
    name, *arguments = program[program[0] == "-m" :]
    try:
        old = flags.parse([word for word in arguments if word not in ("-h", "--help")])
    except InputError:
        return None
    if not {"--data_path", "--use_syn"} & old.keys():
        return None
    draft.note(f"{name} was taken for the ResNet-50 script, by its flags; if it is your own, set train.script")
    return translate.images(old)


def _by_variables(variables: Variables, draft: Draft) -> translate.Translation | None:
    given = translate.known_variables(variables.known)
    if not (chosen_by := sorted({"DATA_PATH", "MODEL_NAME_OR_PATH", "TRAINING_SCRIPT"} & given.keys())):
        return None
    draft.note(f"the job was taken for the container entry point, by {' and '.join(chosen_by)}")
    for name in ("OUTPUT_DIR", "SHARED_PATH"):
        variables.values.pop(name, None)
        draft.explain((CONTAINER, "env", name), f"left out; {_OUTPUT}")
    made = translate.variables(given, "$TRAINLANE_OUTPUT", is_here=False)
    script = made.values.get("train.script", [])
    for name in given:
        del variables.values[name]
        if not script:
            outcome = "no longer a variable; where it has an effect, the settings have that"
        elif f"--{name.lower()}" in script:
            outcome = "now an option in train.script, in lower case"
        else:
            outcome = "left out; the entry point would not pass it to the script either"
        draft.explain((CONTAINER, "env", name), outcome)
    return made


def _in_the_workspace(key: str, folder: str, draft: Draft) -> None:
    """The steps that prepare the data mount only the workspace's PVC, and not where the job had it."""
    text = draft.values.get(key, "")
    is_relative = text and "://" not in text and not text.startswith("/") and text != "synthetic"
    if is_relative and (key != "model.name" or text.startswith(".")):  # else it may be a name on the hub
        if not folder.startswith("/"):
            draft.note(f"{key} is {text}, which is now looked for in the workspace")
            return
        text = draft.values[key] = posixpath.normpath(posixpath.join(folder, text))
    path = PurePosixPath(text)
    if draft.pvc_mount and path.is_relative_to(draft.pvc_mount[0]):
        inside = PurePosixPath(draft.pvc_mount[1], path.relative_to(draft.pvc_mount[0]))
        draft.values[key] = f"./{inside}"
        if not inside.parts:
            draft.note(f"{key} is the whole PVC, which now holds the workspace too; name a folder within it")
    elif path.is_relative_to(MOUNT):
        draft.note(f"{key} is {path}, which the workspace's PVC hides from the steps; copy it to that PVC")
    elif path.is_absolute():
        draft.note(f"{key} is {path}, outside the workspace's PVC; the steps see it only if it is in the image")


def _carry_translation(made: translate.Translation, folder: str, draft: Draft) -> None:
    draft.values = made.values | draft.values
    draft.notes += made.notes
    for key in ("data.source", "model.name", "model.weights"):
        _in_the_workspace(key, folder, draft)
    keys = {old: key for old in made.given if (key := translate.KEYS.get(old, "")) in draft.values}
    for old in keys:
        draft.explain((CONTAINER, "env", old), "")
    if keys:
        draft.note(", ".join(f"{old} is now {key}" for old, key in keys.items()))
    if (nodes := made.given.get("NNODES")) not in (None, str(draft.values["cluster.nodes"])):
        draft.note(f"NNODES is {nodes}, but cluster.nodes follows the replicas")
    if "--output_dir" in made.given:
        draft.note(f"--output_dir: left out; {_OUTPUT}")


def _carry_script(program: list[str], folder: str, draft: Draft) -> None:
    if program[0] == "-m":
        where = folder or "the image's working folder"
        draft.note(f"the module {program[1]} is no longer looked for in {where}; if it lies there, set train.code")
    else:
        program = [posixpath.normpath(posixpath.join(folder, program[0])), *program[1:]]
        if not program[0].startswith("/"):
            draft.note(f"{program[0]} is now looked for in the workspace; if it is in the image, give its whole path")
    draft.values["train.script"] = program
    draft.note(
        "if the pipeline's steps can see the script, its working folder is a copy of its code in the run's folder"
        + ", whatever workingDir says" * bool(folder)
        + ": give data and outputs by absolute paths"
    )


def _carry_start(start: Start, variables: Variables, draft: Draft) -> Launch | None:
    """Gives what decides the number of processes: nothing, where the entry point or an unknown program does."""
    launch = None if start.launch and start.launch.program[:2] == _ENTRY_POINT else start.launch
    if made := _by_flags(launch.program, draft) if launch else _by_variables(variables, draft):
        _carry_translation(made, start.folder, draft)
        if start.arguments:
            draft.note(f"the arguments {quoted(start.arguments)}: left out; the entry point takes none")
        if "train.script" in made.values:
            _carry_script(made.values["train.script"], start.folder, draft)
    elif launch:
        _carry_script(launch.program, start.folder, draft)
    else:
        draft.values["train.script"] = ["train.py", *start.arguments]
        draft.note("the manifest does not show which Python program runs: replace train.py in train.script")
    return launch


def carry(spec: Fields, container: Fields, gpus: int, draft: Draft) -> None:
    variables = Variables(container)
    start = manifest_command.follow(container, variables, draft)
    launch = _carry_start(start, variables, draft)
    if start.folder.startswith("/") and "$" not in start.folder:
        draft.patch_container(workingDir=posixpath.normpath(start.folder))
    operators = spec.section("elasticPolicy").text("nProcPerNode") or spec.text("nprocPerNode")
    operators = operators or variables.known.get("PET_NPROC_PER_NODE", "")
    processes = _processes(launch, operators, variables, gpus, draft)
    draft.values["cluster.procs_per_node"] = processes
    if launch:
        _carry_options(launch, variables, draft)
    variables.carry(draft)
    if moved := [name for name in draft.exported if name in draft.values.get("cluster.env", {})]:
        draft.note(f"{', '.join(moved)}: set by the command before, and now in cluster.env")
    runs = "train.script" if "train.script" in draft.values else "its own training loop"
    for place in ((CONTAINER, "command"), (CONTAINER, "args"), (JOB, "spec", "nprocPerNode")):
        draft.explain(
            place,
            f"Trainlane's node command runs {runs} under torchrun, "
            f"with {console.count(processes, 'process', 'processes')} on each node",
        )
    draft.explain((JOB, "spec", "elasticPolicy", "nProcPerNode"), f"cluster.procs_per_node is {processes}")
