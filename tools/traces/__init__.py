"""Works on a finished trace: analyses, imports of real profiles, and exports.

The layers, from the top: `methods`, then `exports` beside `imports`, then `analysis`.
"""
