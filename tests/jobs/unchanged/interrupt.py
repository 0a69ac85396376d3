from asking import while_asked

for _ in while_asked():
    pass
raise KeyboardInterrupt
