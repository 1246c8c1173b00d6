"""A Ray that stays on this machine."""

import os
import site
from pathlib import Path


def loopback_environment(folder: Path) -> dict[str, str]:
    """Variables under which a Ray started here has the address 127.0.0.1, and contacts nothing else.

    They must be set before Ray is imported. `folder` must last as long as that Ray.
    """
    # Unless it finds this file in its home, Ray asks the clouds' metadata servers where it is, even without telemetry.
    (folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(folder),
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
        "RAY_AUTH_MODE": "token",  # each replica has a port on every interface, which only the token guards
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, makes 127.0.0.1 the node's address
    }
