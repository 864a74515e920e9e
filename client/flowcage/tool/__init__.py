"""Tools that a parent model calls. They need no framework; each adapter is a module of its own, imported by name."""

from flowcage.tool.base import Tool, ToolResult
from flowcage.tool.ralph import RalphTool
from flowcage.tool.workflow import WorkflowTool

__all__ = ["RalphTool", "Tool", "ToolResult", "WorkflowTool"]
