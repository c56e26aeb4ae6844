apiVersion: v2
name: verbatim-gateway
description: An OpenAI-compatible inference gateway that verifies every token it sends
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
