"""Follows a container's command, through its shell script if it has one, up to the program that trains."""

import posixpath
import re
from dataclasses import dataclass, field

from trainlane.compat import manifest_launchers, manifest_shell
from trainlane.compat.manifest_fields import Draft, Fields
from trainlane.compat.manifest_launchers import Launch
from trainlane.compat.manifest_shell import Command, Expansion
from trainlane.compat.manifest_variables import Variables, expanded
from trainlane.errors import InputError
from trainlane.redaction import masked

_MAX_SCRIPT = 1 << 17  # characters. Linux starts no program with a longer argument
_SHOWN = 2000  # characters of a command
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_PREFIXES = ("exec", "env", "/usr/bin/env", "time", "nohup")


@dataclass
class Start:
    launch: Launch | None
    folder: str  # the working folder. Empty or relative where the image has a say
    arguments: list[str] = field(default_factory=list)  # for the image's own entry point


def quoted(words: list[str]) -> str:
    text = " ".join(" ".join(masked(words)).split())
    return f"`{text[:_SHOWN]}{'...' * (len(text) > _SHOWN)}`"


def _script_at(words: list[str]) -> int | None:
    """Where the script is in a command such as `bash -e -c SCRIPT`."""
    if not words or not re.fullmatch(r"(.*/)?(ba|da|z|a)?sh", words[0]):
        return None
    has_script = False
    for index, word in enumerate(words[1:], 1):
        if word.startswith(("-", "+")):
            has_script |= bool(re.fullmatch(r"-[a-z]*c[a-z]*", word))
        elif not re.fullmatch(r"[-+][a-z]*o", words[index - 1]):
            return index if has_script else None
    return None


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """What stands before a command, such as `exec A=1`, and the command."""
    start = next((i for i, w in enumerate(words) if w not in _PREFIXES and not _ASSIGNMENT.fullmatch(w)), len(words))
    return words[:start], words[start:]


class _Shell:
    """What a script's commands have set up so far."""

    def __init__(self, variables: Variables, folder: str, draft: Draft) -> None:
        self.variables, self.folder, self.draft = variables, folder, draft
        self.scope = dict(variables.known)
        self.exported: dict[str, str] = {}
        self.defaulted: list[str] = []

    def _expansion(self) -> Expansion:
        return Expansion(self.scope, self.draft, defaulted=self.defaulted)

    def launch(self, command: Command) -> tuple[Launch | None, list[str]]:
        """With what stays unexpanded in it."""
        expansion = Expansion(self.scope, self.draft)
        words = [word for raw in _split(command.words)[1] for word in expansion.words(raw)]
        if launch := manifest_launchers.parse(words):
            self.defaulted += expansion.defaulted
        return launch, expansion.open

    def assign(self, word: str, *, exports: bool, is_certain: bool) -> bool:
        """Whether that could be done here."""
        name, equals, text = word.partition("=")
        expansion = self._expansion()
        value = "".join(expansion.words(text, split=False)) if equals else self.scope.get(name)
        self.scope.pop(name, None)
        if value is None or expansion.open or not is_certain:
            return False
        if exports or name in self.variables.values or name in self.exported:
            self.exported[name] = value
        if masked({name: value}, "env") == {name: value}:  # a credential is never filled in
            self.scope[name] = value
        return True

    def follow(self, command: Command) -> bool:
        """Whether the recipe can do all that the command does."""
        before, words = _split(command.words)
        is_certain = not command.is_conditional
        if words[:1] == ["cd"] and len(words) == 2 and is_certain:
            expansion = self._expansion()
            self.folder = posixpath.join(self.folder, "".join(expansion.words(words[1])))
            return not expansion.open and self.folder.startswith("/")
        if words[:1] in (["unset"], ["read"], ["for"]):
            for name in words[1:]:
                self.scope.pop(name, None)
        if words and words[0] != "export":
            return False
        done = [self.assign(word, exports=bool(words), is_certain=is_certain) for word in words[1:] or before]
        return all(done) and not command.redirections


def _through_script(commands: list[Command], variables: Variables, folder: str, draft: Draft) -> Start:
    """The program is the last that a launcher starts, else the last that Python does."""
    trial = _Shell(variables, folder, Draft(draft.origin))
    ranks = []
    for index, command in enumerate(commands):
        if found := trial.launch(command)[0]:
            ranks.append((found.launcher != "python", index))
        trial.follow(command)
    chosen = max(ranks)[1] if ranks else len(commands)
    shell, launch = _Shell(variables, folder, draft), None
    left = [[*command.words, *command.redirections] for command in commands[:chosen] if not shell.follow(command)]
    if ranks:
        command = commands[chosen]
        launch, unexpanded = shell.launch(command)
        for word in _split(command.words)[0]:
            if word != "exec" and (word in _PREFIXES or not shell.assign(word, exports=True, is_certain=True)):
                left.append([word])
        left += [[redirection] for redirection in command.redirections]
        left += [[*later.words, *later.redirections] for later in commands[chosen + 1 :]]
        assert launch
        _note_unexpanded([text for text in unexpanded if any(text in word for word in launch.program)], draft)
    if left:
        draft.note(f"the shell's {', '.join(map(quoted, left))}: left out; the nodes run only the training program")
    if shell.defaulted:
        draft.note(f"{', '.join(dict.fromkeys(shell.defaulted))}: the default is taken, as the manifest sets no value")
    for name, value in shell.exported.items():
        variables.export(name, value)
    return Start(launch, shell.folder)


def _note_unexpanded(texts: list[str], draft: Draft) -> None:
    if texts:
        shown = ", ".join(quoted([text]) for text in dict.fromkeys(texts))
        draft.note(f"{shown} in the program's command line: nothing expands that now; write it out")


def follow(container: Fields, variables: Variables, draft: Draft) -> Start:
    words = [expanded(word, variables.known, draft) for name in ("command", "args") for word in container.words(name)]
    folder = container.text("workingDir")
    before, words = _split(words)
    for assignment in filter(None, map(_ASSIGNMENT.fullmatch, before)):
        variables.export(assignment[1], assignment[2])
    index, launch = _script_at(words), manifest_launchers.parse(words)
    if not container.words("command"):
        if index is None and not launch:
            return Start(None, folder, words)
        draft.note("args: taken for the whole command, so the image's entry point no longer runs")
    if index is not None:
        if len(words[index]) > _MAX_SCRIPT:
            raise InputError(
                f"{draft.origin}: the container's shell script has over {_MAX_SCRIPT:,} characters, which is the "
                "limit. Put it in a file in the image."
            )
        try:
            commands = list(manifest_shell.commands(words[index]))
        except ValueError as error:
            draft.note(f"the shell script: left out, as it cannot be read from {quoted([str(error)])} on")
            return Start(None, folder)
        if any(re.fullmatch(r"-[a-z]*[li][a-z]*|--login", option) for option in words[1:index]):
            draft.note(f"{quoted(words[:index])}: no shell reads its profile now; put what that sets in cluster.env")
        if words[index + 1 :]:
            draft.note(f"the shell's arguments {quoted(words[index + 1 :])}: left out")
        return _through_script(commands, variables, folder, draft)
    if launch:
        _note_unexpanded([use for word in launch.program for use in re.findall(r"\$[({]?\w+[)}]?", word)], draft)
    elif words:
        draft.note(f"the command {quoted(words)}: left out; the nodes run only a Python program")
    return Start(launch, folder)
