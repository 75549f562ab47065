"""`raincap adapt`: rain-proofing a captioner from clean photos, within a time budget."""
