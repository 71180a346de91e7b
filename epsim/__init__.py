"""Will expert-parallel dispatch and combine run on this cluster, how fast, and why do they hang?"""
