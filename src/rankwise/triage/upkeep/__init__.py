"""What `rankwise known` does: it turns failures and other lists into entries of the ledger."""
