"""`WebBrowser-v0`: real Chromium in the guest. docs/browser.md is the guide."""

from agentenv.engine.vector.env import MachineVectorEnv
from agentenv.engine.vector.single import MachineEnv
from agentenv.envs.web_browser.family import WebBrowser


class WebBrowserEnv(MachineEnv):
    """`WebBrowser-v0`. docs/browser.md describes its options."""

    family = WebBrowser


class WebBrowserVectorEnv(MachineVectorEnv):
    """`WebBrowser-v0`, as a vector env."""

    family = WebBrowser
