"""What a PyTorchJob's container runs, as settings: its variables and its command line."""

import posixpath
import re
import shlex
from pathlib import PurePosixPath

from pydantic import ValidationError

from trainlane.compat import flags, translate
from trainlane.compat.manifest_fields import Draft, Fields
from trainlane.errors import InputError
from trainlane.redaction import is_secret_variable, masked
from trainlane.settings.sections.cluster import Cluster

_RENDEZVOUS = re.compile(r"MASTER_(ADDR|PORT)|(NODE_|LOCAL_)?RANK|WORLD_SIZE|NNODES|PET_\w+")
_LAUNCHERS = ("torch.distributed.run", "torch.distributed.launch")
_WITHOUT_VALUE = ("standalone", "module", "m", "no-python", "run-path", "use-env", "u")
_REFERENCE = re.compile(r"\$\((\w+)\)")
_SHELL_REFERENCE = re.compile(r"\$\{(\w+)\}|\$(\w+)")
_MAX_SCRIPT = 1 << 17  # characters. Linux starts no program with a longer argument
_OPERATORS = re.compile(r"[;&|<>()\n]+")


def _variables(container: Fields, draft: Draft) -> dict[str, str]:
    variables: dict[str, str] = {}
    secrets = []
    for entry in container.items("env"):
        name, source = entry.text("name"), entry.section("valueFrom")
        secret = source.section("secretKeyRef")
        if secret.text("key") == name:
            secrets.append(secret.text("name"))
        elif source.values:
            draft.note(f"the variable {name}: its value comes from elsewhere; cluster.pod_patch can say that")
        else:
            variables[name] = _expanded(entry.text("value"), variables, _REFERENCE, draft)
        source.skip(*source.values)
        secret.skip(*secret.values)
    secrets += [entry.section("secretRef").text("name") for entry in container.items("envFrom")]
    draft.put("cluster.secrets", [name for name in dict.fromkeys(secrets) if name])
    return variables


def _expanded(text: str, variables: dict[str, str], pattern: re.Pattern[str], draft: Draft) -> str:
    def value(use: re.Match[str]) -> str:
        return draft.repeat(variables.get(use[use.lastindex or 0], use[0]), use[0])

    return pattern.sub(value, text)


def _commands(words: list[str], variables: dict[str, str], draft: Draft) -> list[list[str]]:
    """A shell's script is cut into its commands. Its `export` lines add to the variables."""
    if not (words and re.fullmatch(r"(.*/)?(ba|z)?sh", words[0]) and len(words) > 2 and "c" in words[-2][1:4]):
        return [words] if words else []
    if len(words[-1]) > _MAX_SCRIPT:
        raise InputError(
            f"{draft.origin}: the container's shell script has over {_MAX_SCRIPT:,} characters, which is the limit. "
            "Put it in a file in the image."
        )
    script = re.sub(r"(?m)^[^\S\n]*#.*$", "", words[-1]).replace("\\\n", " ")
    lexer = shlex.shlex(script, posix=True, punctuation_chars=";&|<>\n")
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    commands: list[list[str]] = [[]]
    try:
        for word in lexer:
            if _OPERATORS.fullmatch(word):
                if word[0] == ">" and commands[-1][-1:] in (["1"], ["2"]):  # as in 2>&1
                    commands[-1].pop()
                commands.append([word] if word[0] in "<>" else [])
                continue
            word = _expanded(word, variables, _SHELL_REFERENCE, draft)
            if commands[-1] in ([], ["export"]) and (assigned := re.fullmatch(r"(\w+)=([^$`]*)", word)):
                variables[assigned[1]] = assigned[2]
            else:
                commands[-1].append(word)
    except ValueError:
        return [words]
    return [command for command in commands if command not in ([], ["export"], [">&", "1"])]


def _program(command: list[str], draft: Draft) -> list[str]:
    """The Python program that a command starts, with its arguments. Empty for any other command."""
    first, *rest = command[1:] or command if command[0] == "exec" else command
    if not re.fullmatch(r"torchrun|python[\d.]*", posixpath.basename(first)):
        return []
    while rest and rest[0].startswith("-"):
        option, equals, value = rest.pop(0).lstrip("-").partition("=")
        option = option.replace("_", "-")
        if option == "c":
            return []
        if option in ("m", "module") and rest[:1] != ["pip"] and rest:
            if rest[0] not in _LAUNCHERS:
                return ["-m", *rest]
            rest.pop(0)
        elif option == "m":
            return []
        elif not equals and option not in _WITHOUT_VALUE and len(option) > 1 and rest:
            value = rest.pop(0)
        if option == "nproc-per-node" and value.isdigit():
            draft.values["cluster.procs_per_node"] = value
    return rest


def _translation(program: list[str], variables: dict[str, str], draft: Draft) -> translate.Translation | None:
    """None for a program of the user's own."""
    given = translate.known_variables(variables)
    if program and program[:2] != ["-m", "trainlane.compat.entrypoint"]:
        try:
            old = flags.parse([word for word in program[1 + (program[0] == "-m") :] if word not in ("-h", "--help")])
        except InputError:
            return None
        if not {"--data_path", "--use_syn"} & old.keys():
            return None
        made = translate.images(old)
        name = program[program[0] == "-m"]
        draft.note(f"{name} was taken for the ResNet-50 script, by its flags; if it is your own, set train.script")
        return made
    if not {"DATA_PATH", "MODEL_NAME_OR_PATH", "TRAINING_SCRIPT"} & given.keys():
        return None
    for name in (*given, "OUTPUT_DIR", "SHARED_PATH"):
        variables.pop(name, None)
    return translate.variables(given, "$TRAINLANE_OUTPUT", is_here=False)


def _in_the_workspace(key: str, draft: Draft) -> None:
    """The steps that prepare the data mount only the workspace's PVC, and not where the job had it."""
    path = PurePosixPath(draft.values.get(key, ""))
    if draft.pvc_mount and path.is_relative_to(draft.pvc_mount[0]):
        inside = PurePosixPath(draft.pvc_mount[1], path.relative_to(draft.pvc_mount[0]))
        draft.values[key] = f"./{inside}"
        if not inside.parts:
            draft.note(f"{key} is the whole PVC, which now holds the workspace too; name a folder within it")
    elif path.is_absolute():
        draft.note(f"{key} is {path}, outside the workspace's PVC; the steps see it only if it is in the image")


def carry(container: Fields, draft: Draft) -> None:
    variables = _variables(container, draft)
    words = [_expanded(w, variables, _REFERENCE, draft) for name in ("command", "args") for w in container.words(name)]
    commands = _commands(words, variables, draft)
    programs = [_program(command, draft) for command in commands]
    chosen = max((index for index, program in enumerate(programs) if program), default=None)
    program = [] if chosen is None else programs[chosen]
    for command in (command for index, command in enumerate(commands) if index != chosen):
        draft.note(f"the command `{' '.join(masked(command))[:100]}`: the nodes run only the training program")
    if (processes := variables.get("NPROC_PER_NODE", variables.get("PET_NPROC_PER_NODE", ""))).isdigit():
        draft.values.setdefault("cluster.procs_per_node", processes)
    if made := _translation(program, variables, draft):
        draft.values = made.values | draft.values
        draft.notes += made.notes
        draft.note("the output now goes to runs/NAME/model in the workspace")
        for key in ("data.source", "model.name", "model.weights"):
            _in_the_workspace(key, draft)
    elif program:
        if program[0] != "-m" and (folder := container.text("workingDir")):
            program[0] = posixpath.join(folder, program[0])
        elif program[0] != "-m" and not program[0].startswith("/"):
            draft.note(f"{program[0]} is now looked for in the workspace; if it is in the image, give its whole path")
        draft.values["train.script"] = program
        if unset := [word for word in program if "$" in word]:
            draft.note(f"{', '.join(unset)} in train.script: no shell expands that")
    else:
        draft.values["train.script"] = ["train.py"]
        draft.note("the manifest does not show which Python program runs: replace train.py in train.script")
    draft.put("cluster.env", dict(item for item in variables.items() if _is_passed_on(*item, draft)))


def _is_passed_on(name: str, value: str, draft: Draft) -> bool:
    if _RENDEZVOUS.fullmatch(name):  # the operator sets these
        return False
    if is_secret_variable(name, value):
        draft.note(f"{name} looks like a credential, and was left out. Name a secret that holds it in cluster.secrets")
        return False
    try:
        Cluster(env={name: value})
    except ValidationError as error:
        draft.note(error.errors()[0]["msg"].removeprefix("Value error, "))
        return False
    return True
