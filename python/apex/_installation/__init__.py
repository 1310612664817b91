"""What an installation holds, and the commands that mend it.

The loader's errors and the doctor both draw on this package. It needs only the standard library,
and starts no process.
"""
