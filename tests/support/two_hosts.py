"""Two test hosts on this machine."""

import os
import subprocess
from contextlib import suppress

import pytest


@pytest.fixture
def two_hosts(tmp_path):
    """Two network namespaces, at 10.77.0.1 and 10.77.0.2, joined only to each other.

    It gives the words and the environment that start a launcher on the first, and a function that cuts the
    link.
    """
    names = [f"graphbuilder-{os.getpid()}-{side}" for side in "ab"]

    def ip(*words):
        subprocess.run(["ip", *words], check=True, capture_output=True, text=True)

    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip(*f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}".split())
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"network namespaces cannot be made here: {getattr(error, 'stderr', error)}")
        for number, name in enumerate(names, 1):
            ip("-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield (
            ["ip", "netns", "exec", names[0]],
            _environment(*names, tmp_path),
            lambda: ip("-n", names[1], "link", "set", "wire", "down"),
        )
    finally:
        for name in names:
            with suppress(OSError, subprocess.CalledProcessError):
                ip("netns", "delete", name)


def _environment(first, second, tmp_path):
    # Stands in for ssh: it enters the host's namespace, takes its name, and runs the command there.
    shell = tmp_path / "enter"
    shell.write_text(
        '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
        f'[ "$1" = 10.77.0.1 ] && host={first} || host={second}\nshift\n'
        'exec ip netns exec $host unshare --uts sh -c "hostname $host; $*"\n'
    )
    shell.chmod(0o755)
    settings = {"HYDRA_LAUNCHER": "ssh", "HYDRA_LAUNCHER_EXEC": str(shell), "HYDRA_IFACE": "wire"}
    settings |= {
        "MPIR_CVAR_NOLOCAL": "1",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "wire",
        "UCX_TLS": "tcp,self",
        "UCX_NET_DEVICES": "wire",
    }
    settings |= {"OMPI_MCA_plm_rsh_agent": str(shell), "PRTE_MCA_plm_ssh_agent": str(shell)}
    return os.environ | settings
