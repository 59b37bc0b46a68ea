apiVersion: v2
name: muster
description: Share a pool of GPUs among teams, with queues, quotas and gang-scheduled jobs.
version: 0.1.0
appVersion: 0.1.0
