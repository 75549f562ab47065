# For Home Assistant. Copy it to config/blueprints/automation/raincap/, as docs/cameras.md says.
blueprint:
  name: raincap alert on a phone
  description: Sends a camera's alerts, with their picture, to the Home Assistant app.
  domain: automation
  homeassistant:
    min_version: 2024.10.0
  input:
    alerts:
      name: Alerts
      description: One for each rule that you want to hear of. A camera's Notice is for tests and a full disk.
      selector:
        entity:
          multiple: true
          filter: { integration: mqtt, domain: event }
    phone:
      name: Phone
      description: Its notify action, such as notify.mobile_app_pixel.
      default: notify.notify
      selector:
        text:

mode: queued
max: 1000

triggers:
  # An entity that comes back shows its last alert again, which is no news.
  - trigger: state
    entity_id: !input alerts
    not_from: unavailable
    not_to: [unavailable, unknown]

conditions:
  - "{{ trigger.from_state is not none and trigger.to_state is not none }}"
  - "{{ trigger.to_state.attributes.id != trigger.from_state.attributes.get('id') }}"

actions:
  - variables:
      picture: "{{ device_entities(device_id(trigger.entity_id)) | select('match', 'image[.]') | first | default('') }}"
  - action: !input phone
    data:
      title: "{{ trigger.to_state.attributes.camera }}"
      message: "{{ trigger.to_state.attributes.message }}"
      data:
        # A repeat replaces the notification that has its id.
        tag: "raincap-{{ trigger.to_state.attributes.id }}"
        image: "{{ '/api/image_proxy/' ~ picture if picture and trigger.to_state.attributes.picture else '' }}"
