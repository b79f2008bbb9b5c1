"""Builds images from Dockerfiles and recipes, running their steps in sandboxes."""

from agentenv.builder import build
from agentenv.images import sources

sources.builders.append(build.build)
