"""Who works when: simulated time, jobs, and the two drivers of rounds."""
