"""The check that the host does at boot what `on_reboot` says."""

from dflashctl.agent.common import requests
from dflashctl.operations.doctor.context import CheckResult, Checkup


def boot_unit(checkup: Checkup) -> CheckResult:
    unit = checkup.host.request(requests.BOOT_UNIT, None)
    if checkup.host.config.settings.on_reboot != "resume":
        if unit["installed"]:
            message = f"`on_reboot` is not `resume`, and {unit['path']} is still installed"
            return CheckResult("warning", message, checkup.setup)
        return CheckResult("skipped", "`on_reboot` is not `resume`")
    if unit["problem"]:
        message = f"nothing will resume at boot: {unit['problem']}"
        return CheckResult("error", message, unit["fix"] or checkup.setup)
    return CheckResult("ok", f"{unit['path']} resumes runs at boot")
