apiVersion: v2
name: ps-fleet
description: A fleet of ps-server shards, with its backup watcher, a mirror and alerts.
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.29.0-0"
