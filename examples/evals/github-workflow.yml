# Copy this to .github/workflows/eval.yml, and your golden set to evals/golden.json.
#
# Secret:     FAIRGATE_API_KEY   a key whose team may use both models
# Variables:  FAIRGATE_URL       the gateway, which the runner must be able to reach
#             FAIRGATE_SOURCE    what pip installs Fairgate from: a wheel's URL, or git+URL@TAG
#             EVAL_MODEL         the model on trial
#             EVAL_BASELINE      the model in service, or a kept run such as evals/accepted.json
name: Eval gate

on:
  push:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  eval:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install Fairgate
        env:
          SOURCE: ${{ vars.FAIRGATE_SOURCE }}
        run: pip install "$SOURCE"
      - name: Run the golden set
        env:
          FAIRGATE_URL: ${{ vars.FAIRGATE_URL }}
          FAIRGATE_API_KEY: ${{ secrets.FAIRGATE_API_KEY }}
          MODEL: ${{ vars.EVAL_MODEL }}
          BASELINE: ${{ vars.EVAL_BASELINE }}
        run: |
          fairgate eval --cases evals/golden.json --model "$MODEL" --baseline "$BASELINE" \
            --repeat 3 --min-pass 0.9 --max-latency 30s --junit eval.xml --json > eval.json
      - name: Keep the results
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v5
        with:
          name: eval
          path: |
            eval.json
            eval.xml
