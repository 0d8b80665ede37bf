"""Works on a finished trace: analyses, imports of real profiles, and exports."""
