"""A real Kubernetes control plane on loopback, with vnodeslice in it: for the demo and for tests."""

from vnodeslice_tools.sandbox._pki import Pki
from vnodeslice_tools.sandbox._processes import Process, SandboxError
from vnodeslice_tools.sandbox._sandbox import Sandbox

__all__ = ["Pki", "Process", "Sandbox", "SandboxError"]
