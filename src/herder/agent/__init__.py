"""The tool loop, and the MCP client whose tools it runs."""
