apiVersion: v2
name: herder
description: An LLM inference gateway in front of the engines' pods
type: application
version: 0.1.0
appVersion: 0.1.0
