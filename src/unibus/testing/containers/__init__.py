"""Throwaway brokers in containers. Needs the extra `testing` and a local Docker or Podman."""

from unibus.testing.containers.engine import Container, ContainerError, NoEngine, start
from unibus.testing.containers.images import IMAGES

__all__ = ["IMAGES", "Container", "ContainerError", "NoEngine", "start"]
