# This folder is a Helm chart. Its templates read the kustomize folders beside them, so each object is written once.
apiVersion: v2
name: vnodeslice
description: Lets every replica of a Kubernetes controller work at once.
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
