#pragma once

// Reads STDERR_RING_VARIABLE. The ring is mapped at the first write.
void ReadStderrSetting(void);
