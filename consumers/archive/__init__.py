"""Reading a recording, with no broker: audit, inspect, export, report, and preparing a replay."""
