"""Tables, profiles, the planner and the control policy.

This file imports nothing: the plugin loads the package inside vLLM, with only the standard library.
"""

__version__ = "0.1.0"
