"""The sentences and tables of `epsim plan`, which the terminal and the HTML page share."""
