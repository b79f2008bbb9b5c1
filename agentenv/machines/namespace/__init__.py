"""Machines made of Linux namespaces, for hosts with no KVM."""
