# Pins a tag of the module repository in test. To make it available to prod, the job that applies it
# runs `towpath report infra/test --version V --commit ID --check applied --pass`.
apiVersion: towpath/v1alpha1
kind: Environment
metadata: {namespace: infra, name: test}
spec:
  subscriptions:
    repos:
      git:
        - {repoURL: https://github.com/acme/modules.git, semverConstraint: ">=1.0.0"}
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: https://github.com/acme/config.git
        writeBranch: main
        terraform:
          modules:
            - name: db
              source: git::https://github.com/acme/modules.git//postgres
              file: infra/test/db.tf.json
              schema: schema.json
              inputs: {name: orders-test, size_gb: 10, backup_days: 1}
              outputs: [endpoint]
  verification:
    checks: [applied]
---
apiVersion: towpath/v1alpha1
kind: Environment
metadata: {namespace: infra, name: prod}
spec:
  subscriptions:
    upstreamEnvs:
      - name: test
  promotionMechanisms:
    gitRepoUpdates:
      - repoURL: https://github.com/acme/config.git
        writeBranch: main
        terraform:
          modules:
            - name: db
              source: git::https://github.com/acme/modules.git//postgres
              file: infra/prod/db.tf.json
              schema: schema.json
              inputs:
                name: orders
                size_gb: 500
                tags: {log_path: "/var/log/${service}"}
              outputs: [endpoint]
  verification:
    checks: [applied]
---
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata: {namespace: infra, name: test}
environment: test
enableAutoPromotion: true
---
apiVersion: towpath/v1alpha1
kind: PromotionPolicy
metadata: {namespace: infra, name: prod}
environment: prod
enableAutoPromotion: true
