version: 2
updates:
  - package-ecosystem: cargo
    directory: /
    schedule:
      interval: weekly
    groups:
      compatible:
        update-types: [minor, patch]
    ignore:
      - dependency-name: idna_adapter
  - package-ecosystem: github-actions
    directory: /
    schedule:
      interval: weekly
