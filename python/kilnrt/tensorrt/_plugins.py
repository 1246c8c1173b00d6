"""What programs call to find plugins. Kiln runs none of TensorRT's, so its registry is empty."""

from typing import Any, NoReturn

from ._callbacks import ILogger
from ._network import PLUGIN_ADVICE
from ._object import Fixed, Object, refusal


class IPluginRegistry(Object):
    plugin_creator_list = all_creators = Fixed[tuple[()]](())

    def get_plugin_creator(self, type: str, *_version_and_namespace: str, **_named: str) -> NoReturn:
        raise refusal(f'the plugin "{type}"', PLUGIN_ADVICE)

    get_creator = get_plugin_creator

    def register_creator(self, creator: Any, plugin_namespace: str = "") -> NoReturn:
        raise refusal("register_creator", PLUGIN_ADVICE)

    def load_library(self, plugin_path: str) -> NoReturn:
        raise refusal(f'the plugin library "{plugin_path}"', PLUGIN_ADVICE)


def get_plugin_registry() -> IPluginRegistry:
    return IPluginRegistry()


def init_libnvinfer_plugins(logger: ILogger | None, namespace: str) -> bool:
    """Has nothing to load: the plugins' operators that Kiln has are built in."""
    return True
