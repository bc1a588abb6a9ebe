"""The plan of `setup`, and its result."""

from rich.text import Text

from dflashctl.agent.common.text import some
from dflashctl.operations.setup import SetupPlan, SetupResult
from dflashctl.views.console import first_lines, plain

_MAX_REQUIREMENTS = 40
_DONE = {
    "packages": "installed the system's packages",
    "environment": "made the environment",
    "requirements": "installed the requirements",
    "boot-unit": "installed the unit that resumes runs at boot",
    "remove-boot-unit": "removed the unit that resumed runs at boot",
}


def setup_plan(plan: SetupPlan) -> Text:
    steps = plan["steps"]
    if steps:
        rows = [plain(f"the plan, for {plan['system']}:", "bold")]
    else:
        rows = [Text("nothing to do: the host is set up", "green")]
    if "packages" in steps:
        sudo = "sudo " if plan["sudo"] else ""
        rows.append(plain(f"  {sudo}apt-get install {' '.join(plan['packages'])}"))
    if "environment" in steps:
        kind = "conda" if plan["installer"] == "conda" else "virtual"
        rows.append(plain(f"  make a {kind} environment for {plan['python']}"))
    if "requirements" in steps:
        rows += _requirements(plan)
    unit = f"the systemd unit {plan['boot_unit'] or 'of `on_reboot`'}"
    if "boot-unit" in steps:
        rows.append(
            plain(f"  install {unit}, to resume runs at boot and let them save at shutdown")
        )
    if "remove-boot-unit" in steps:
        rows.append(plain(f"  remove {unit}, since `on_reboot` is not `resume`"))
    rows += [plain(f"note: {note}", "yellow") for note in plan["notes"]]
    return Text("\n").join(rows)


def _requirements(plan: SetupPlan) -> list[Text]:
    rows, tool, program = [], plan["installer"], plan["program"]
    what = f"for {plan['python']}, from {some(plan['sources'])}:"
    if tool != "pip":
        if not program:
            rows.append(plain("  pip install uv into a temporary folder, since the host has none"))
        rows.append(plain(f"  {program or tool} {'sync' if tool == 'uv' else 'env update'} {what}"))
        rows += first_lines(plan["declared"], _MAX_REQUIREMENTS, "    ")
    if lines := [line.partition(" --hash")[0].strip() for line in plan["requirements"]]:
        rows.append(plain(f"  pip install {what}" if tool == "pip" else "  then pip install:"))
        rows += first_lines(lines, _MAX_REQUIREMENTS, "    ")
    return rows


def setup_result(result: SetupResult) -> Text:
    return Text(", ".join(_DONE[step] for step in result["done"]) or "changed nothing", "green")
