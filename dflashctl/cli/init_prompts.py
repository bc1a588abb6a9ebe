"""The questions of `init`: where the jobs run, with which Python, and what they run."""

from dataclasses import replace

from dflashctl.agent.common.errors import HostError
from dflashctl.config.values import Destination
from dflashctl.operations import init as operation
from dflashctl.operations.free_place import find_place
from dflashctl.operations.init import InitOptions
from dflashctl.operations.setup import default_python
from dflashctl.views import console, prompts
from dflashctl.views import init as view


def interview(options: InitOptions) -> InitOptions:
    if not options.ssh:
        question = "The ssh host, as [user@]host[:port] or an alias (nothing for this machine)"
        options = replace(options, ssh=prompts.ask(question, "", _destination))
    options = _ask_container(options)
    options = _ask_python(options)
    options = replace(options, place=find_place(operation.draft(options), console.notice))
    if options.recipe or options.command:
        return options
    if (operation.draft(options).root / "train.py").is_file():
        default = "python train.py"
    elif prompts.agree("Copy the bundled DFlash trainer and a recipe into the project?"):
        return replace(options, recipe=operation.DEFAULT_RECIPE)
    else:
        default = ""
    return replace(options, command=prompts.ask("The job's command", default, str) or None)


def _destination(text: str) -> str | None:
    return text if text and Destination.parse(text) else None


def _ask_container(options: InitOptions) -> InitOptions:
    try:
        proxmox = operation.find_containers(options, console.notice)
    except HostError as error:
        error.hint += "\nor have init write the file with no questions and no connection: --yes"
        raise
    if proxmox is None:
        return options
    if not (containers := proxmox["containers"]):
        console.notice("this Proxmox node has no containers")
        return options
    console.show(view.containers(containers), console.err)

    def parse(text: str) -> int | None:
        for container in containers:
            if text in (str(container["id"]), container["name"]):
                return container["id"]
        if text != "none":
            raise ValueError("type an id or a name from the list, or none for the node itself")
        return None

    running = [container for container in containers if container["status"] == "running"]
    chosen = prompts.ask("The container", str((running or containers)[0]["id"]), parse)
    return replace(options, container=chosen, sudo=bool(chosen) and proxmox["sudo"])


def _ask_python(options: InitOptions) -> InitOptions:
    try:
        found = operation.list_pythons(options, console.notice)
    except HostError as error:
        console.notice(f"cannot look for Python: {error.message}")
        found = []
    config = operation.draft(options)
    usual = default_python(config)
    paths = [python["path"] for python in found]
    tail = usual.removeprefix("~")
    known = next((path for path in paths if path.endswith(tail)), None)
    console.show(view.pythons(found, None if known else usual), console.err)
    paths += [] if known else [usual]

    def parse(text: str) -> str:
        if "/" in text:
            return text
        if not (text.isdecimal() and 1 <= int(text) <= len(paths)):
            raise ValueError("type a number from the list, or a path")
        return paths[int(text) - 1]

    best = paths[0] if found and found[0]["torch"] else known or usual
    return replace(
        options, python=prompts.ask("The job's Python", str(paths.index(best) + 1), parse)
    )
