# Outbound Connections and inbound Receivers for `towpath serve`, which reads each secret from an
# environment variable. A public registry needs no Connection.
apiVersion: towpath/v1alpha1
kind: Connection
metadata: {name: git}
spec:
  type: git
  url: https://github.com/acme
  authSecret: {env: GIT_TOKEN}
---
apiVersion: towpath/v1alpha1
kind: Connection
metadata: {name: argocd}
spec:
  type: argocd
  url: https://argocd.acme.example
  authSecret: {env: ARGOCD_TOKEN}
---
# POST /hooks/github: pushes, pull requests and GHCR packages.
apiVersion: towpath/v1alpha1
kind: Receiver
metadata: {name: github}
spec:
  sender: github
  secret: {env: WEBHOOK_SECRET}
---
# POST /hooks/registry: the notifications of a CNCF distribution registry.
apiVersion: towpath/v1alpha1
kind: Receiver
metadata: {name: registry}
spec:
  sender: distribution
  secret: {env: WEBHOOK_SECRET}
