"""The command lines with which `herder serve` starts other engines."""
