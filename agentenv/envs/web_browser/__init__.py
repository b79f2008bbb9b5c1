"""`WebBrowser-v0`: real Chromium in the guest. docs/browser.md is the guide."""

from agentenv.envs.web_browser.family import WebBrowser
from agentenv.vector.env import MachineVectorEnv
from agentenv.vector.single import MachineEnv


class WebBrowserEnv(MachineEnv):
    family = WebBrowser


class WebBrowserVectorEnv(MachineVectorEnv):
    family = WebBrowser
