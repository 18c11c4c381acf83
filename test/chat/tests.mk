TEST_DRIVERS += $(BUILD)/test/chat/driver

$(BUILD)/test/chat/driver: %: %.o $(BUILD)/libdeltad.a
	$(CC) $(CFLAGS) $(LDFLAGS) -o $@ $^ $(LDLIBS)
